"""Reads and writes the state of Ray's head that the hook SHARES needs. Use it only while that hook is on."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ray.core.generated.autoscaler_pb2 import ClusterResourceState

NAMESPACE = b"sweep-shares"
TIMEOUT = 10.0  # seconds for each call, which then raises a RayError


class HeadState:
    """This package's entries in the head's key-value store, and the resources that the head knows of."""

    def __init__(self) -> None:
        from ray.experimental.internal_kv import internal_kv_get_gcs_client

        self._client = internal_kv_get_gcs_client()

    def write(self, key: str, value: bytes) -> None:
        """Add an entry, or replace it."""
        self._client.internal_kv_put(key.encode(), value, overwrite=True, namespace=NAMESPACE, timeout=TIMEOUT)

    def erase(self, key: str) -> None:
        """Remove an entry, if it is there."""
        self._client.internal_kv_del(key.encode(), del_by_prefix=False, namespace=NAMESPACE, timeout=TIMEOUT)

    def read_all_but(self, own_key: str) -> dict[str, bytes]:
        """Return all entries except one, by key."""
        all_keys = self._client.internal_kv_keys(b"", namespace=NAMESPACE, timeout=TIMEOUT)
        keys = [key for key in all_keys if key != own_key.encode()]
        if not keys:
            return {}
        entries = self._client.internal_kv_multi_get(keys, namespace=NAMESPACE, timeout=TIMEOUT)
        return {key.decode(): value for key, value in entries.items()}

    def resources(self) -> "ClusterResourceState":
        """Return what each node has and has free, and what waits for resources."""
        from ray.core.generated.autoscaler_pb2 import GetClusterResourceStateReply

        reply = GetClusterResourceStateReply.FromString(self._client.get_cluster_resource_state(TIMEOUT))
        return reply.cluster_resource_state
