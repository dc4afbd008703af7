"""As much of W&B's service as its real client needs, on loopback. Like the service, it never reuses a deleted id."""

import gzip
import http.server
import json
import re
import threading

PROJECT = {"id": "p", "name": "p", "entity": {"id": "e", "name": "team"}}


class WandbService(http.server.ThreadingHTTPServer):
    """`runs` holds each run's display name and history by its id."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.runs, self.deleted, self.refused_names = {}, set(), []
        self.variables = {"WANDB_BASE_URL": f"http://127.0.0.1:{self.server_port}", "WANDB_API_KEY": "k" * 40}
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def delete(self, run_id):
        self.deleted.add(run_id)
        del self.runs[run_id]

    def graphql(self, query, variables):
        if "upsertBucket" in query:
            return self._upsert(variables)
        if "createRunFiles" in query:
            files = [{"name": x, "uploadUrl": f"{self.variables['WANDB_BASE_URL']}/upload"} for x in variables["files"]]
            return 200, {"data": {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}}
        found = [x for x in self.runs if json.dumps(x) in (variables.get("filters") or "")]
        nodes = [{"node": {"id": x, "name": x, "state": "finished", "config": "{}"}, "cursor": x} for x in found]
        runs = {"edges": nodes, "pageInfo": {"endCursor": None, "hasNextPage": False}}
        project = PROJECT | {"bucket": None, "runCount": len(found), "readOnly": False, "runs": runs}
        viewer = {"id": "u", "entity": "team", "username": "u", "flags": "{}", "teams": {"edges": []}}
        data = {"viewer": viewer, "serverInfo": {"features": []}, "model": project, "project": project}
        return 200, {"data": data}

    def _upsert(self, variables):
        run_id = variables.get("name") or variables["id"]
        if run_id in self.deleted:
            return 409, {"errors": [{"message": f"run {run_id} was previously created and deleted; try a new run id"}]}
        if any(name in (variables.get("displayName") or "") for name in self.refused_names):
            return 400, {"errors": [{"message": "not this one"}]}
        run = self.runs.setdefault(run_id, {"name": variables.get("displayName"), "history": []})
        bucket = {"id": run_id, "name": run_id, "displayName": run["name"], "project": PROJECT}
        return 200, {"data": {"upsertBucket": {"bucket": bucket, "inserted": True}}}

    def stream(self, run_id, files):
        if run_id in self.deleted:
            return 404, {"error": "run not found"}
        self.runs[run_id]["history"] += map(json.loads, files.get("wandb-history.jsonl", {}).get("content", []))
        return 200, {}

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = json.loads(gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body)
        stream = re.search(r"/(\w+)/file_stream", self.path)
        if stream:
            status, reply = self.server.stream(stream[1], request.get("files") or {})
        else:
            status, reply = self.server.graphql(request["query"], request.get("variables") or {})
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def do_PUT(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass
