"""A fingerprint notices every change to what a module leads to, and takes no mere reading for one."""

import mmap
import os
import random
import sys
import textwrap
import types

import numpy
import pytest
import torch

from orchestrator.worker.fingerprints import checksums
from orchestrator.worker.fingerprints.fingerprint import Fingerprint
from orchestrator.worker.fingerprints.libraries import LibraryGlobals

LIBRARIES = LibraryGlobals(lambda file: file == "/project/subject.py")
IMPORTS = "import abc, array, collections, copy, dataclasses, enum, functools, io, itertools, logging, os, pathlib, pickle, random, re, threading, numpy as np, pandas as pd, torch\n"
MODEL = "m = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)); x = torch.rand(4, 2)"
OPTIMIZER = f"{MODEL}; o = torch.optim.SGD(m.parameters(), lr=1); s = torch.optim.lr_scheduler.StepLR(o, 5); o.step()"
FRAME = "d = pd.DataFrame({'a': [1.0, 2], 'b': ['x', 'y'], 'c': pd.Categorical(['u', 'v']), 't': pd.to_datetime([1, 2]), 'n': pd.array([1, None]), 'o': [[1], [2]]}, index=['p', 'q'])"
FOREST = "from sklearn.ensemble import RandomForestClassifier as F\nf = F(2, random_state=0).fit([[0], [1]], [0, 1])"
BACKEND = "import tokenizers\nb = tokenizers.Tokenizer(tokenizers.models.WordLevel({'a': 0, '?': 1}, unk_token='?'))"
TOKENIZER = f"{BACKEND}\nimport transformers\nt = transformers.PreTrainedTokenizerFast(tokenizer_object=b, pad_token='?'); del b"

# Each case has a module's source, code that only reads it, and the changes that must each be noticed.
CASES = {
    "names": ("a = 1000; z = 0.0", "a = int('1000')", ["a = 2", "a = 1000.0", "z = -0.0", "b = 1", "del a"]),
    "containers": (
        "d = {'a': [{'b': {1}}], 'e': []}; l = [[1], []]; q = collections.deque([1, 2]); o = collections.OrderedDict(a=1, b=1); c = collections.defaultdict(int)",
        "copy.deepcopy(d); d['e'].append(1); d['e'].pop()",
        ["d['a'][0]['b'].add(2)", "d['f'] = d.pop('e')", "l[1].append(l[0].pop())", "q.rotate()", "o.move_to_end('a')", "c[1]"],
    ),
    "long lists": ("t = [str(i) for i in range(5000)]; n = [0] * 5000", "sorted(t)", ["t[77] = ''", "t.reverse()", "n[9] = False"]),
    "buffers": ("b = bytearray(3); a = array.array('d', [1]); s = io.StringIO('ab')", "bytes(b)", ["b[0] = 1", "a[0] = 2", "s.read(1)"]),
    "classes": (
        "class A(abc.ABC):\n    seen = []\n    class B: n = 0\nclass S:\n    __slots__ = ['v']\n@dataclasses.dataclass\nclass C:\n    lr: float = 1\nclass E(enum.Enum):\n    X = []\nc = C(); s = S()",
        "isinstance(1, A); copy.copy(c); pickle.dumps(c); vars(c); repr(c); A.__annotations__; E([])",
        ["A.seen.append(1)", "A.B.n = 1", "A.new = 1", "c.lr = 2", "s.v = 1", "E.X.value.append(1)", "c.__class__ = A.B"],
    ),
    "functions": (
        "def f(a=[], *, k={}): return a, k\ndef make():\n    n = 0\n    def count():\n        nonlocal n\n        n += 1\n    return count\ng = torch.no_grad()(make()); p = functools.partial(f, []); h = functools.singledispatch(f)",
        "f(); f.__annotations__; h(1)",
        ["f()[0].append(1)", "f()[1][1] = 1", "f.calls = 1", "g()", "p()[0].append(1)"],
    ),
    "iterators": (
        "i = iter([1, 1]); c = itertools.count(); y = itertools.cycle([1, 1, 1]); [next(y) for _ in range(4)]; g = (0 for _ in range(9)); next(g); f = open(os.__file__)",
        "g.gi_frame",
        ["next(i)", "next(c)", "next(y)", "next(g)", "next(f)", "f.read(1)", "f.close()"],
    ),
    "generators": (
        "r = random.Random(0); g = np.random.default_rng(0); s = np.random.RandomState(0); t = torch.Generator(); draw = random.Random(1).random",
        "copy.deepcopy((r, g, s)); t.get_state()",
        ["r.random()", "g.random()", "g.spawn(1)", "s.rand()", "torch.rand(1, generator=t)", "draw()"],
    ),
    "libraries' own": (
        "from random import random as draw, choice\nfrom numpy.random import rand\nfrom os import environ\nfrom sys import stdout, modules\nlog = logging.getLogger('subject'); lock = threading.Lock(); p = pathlib.Path('a/b'); e = re.compile('a'); g = torch.default_generator",
        "draw(); rand(); torch.rand(1); log.warning('w'); lock.acquire(); lock.release(); str(p); hash(p); p.parts; e.match('a'); print(file=stdout)",
        ["p = p / 'c'"],
    ),
    "arrays": (
        "a = np.zeros((2, 3)); v = np.zeros((4, 4))[:, 1]; o = np.array([[], None], dtype=object); big = np.zeros(2**19); s = np.array(['a' * 40], dtype='T')",
        "a.sum(); a[:] = 0; big[7000] = 0; big.sum()",
        ["a[1, 1] = 1", "a.shape = (3, 2)", "v += 1", "o[0].append(1)", "o[1] = 1", "big[0] = 1", "big[7000] = 1", "big[-1] = 1", "s[0] = 'b' * 40"],
    ),
    "tensors": (
        "t = torch.zeros(3, dtype=torch.bfloat16); w = torch.zeros(2**19); s = torch.eye(2).to_sparse(); e = torch.empty(2, device='meta'); lazy = torch.nn.LazyLinear(1)",
        "t.sum(); w.numpy(); s.to_dense()",
        ["t.data += 1", "w.numpy()[9000] = 1", "t.requires_grad_()", "t.unsqueeze_(0)", "s._values().mul_(2)", "lazy(w)"],
    ),
    "models": (
        f"{MODEL}; m.eval()",
        "m(x); m.eval(); m.to('cpu'); m.zero_grad(); copy.deepcopy(m); m.load_state_dict(m.state_dict())",
        ["m.train()", "m(x).sum().backward()", "m[0].weight.data.mul_(2)", "m[1].running_mean += 1", "m.double()", "m.register_forward_hook(print)", "m[0].bias.register_hook(print)"],
    ),
    "optimizers": (OPTIMIZER, "o.state_dict(); s.get_last_lr()", ["s.step()", "o.param_groups[0]['lr'] = 2"]),
    "own optimizers": ("class O(torch.optim.Optimizer):\n    def step(self, seen=[]): return seen", "O([torch.ones(1)], {}).step()", ["O([torch.ones(1)], {}).step().append(1)"]),
    "frames": (
        FRAME,
        "d['a'].sum(); d.loc['p']; d.describe(); d.groupby('c').size(); repr(d); d.values; d.copy(); d[d.a > 1]; d.index.is_unique; d.dtypes; d.b.str.upper(); d.t.dt.year",
        ["d.loc['p', 'a'] = 5", "d.loc['p', 'b'] = 'z'", "d.loc['p', 'c'] = 'v'", "d.loc['p', 'n'] = 3", "d['e'] = 1", "d.o.iloc[0].append(1)", "d.index.name = 'i'", "d.dropna(inplace=True)", "d.rename(columns={'a': 'A'}, inplace=True)"],
    ),
    "estimators": (FOREST, "f.predict([[0]])", ["f.set_params(max_depth=1)", "f.fit([[0], [1]], [1, 0])", "f.estimators_[0].tree_.value[:] = 7"]),
    "configurations": ("import omegaconf\nc = omegaconf.OmegaConf.create({'a': {'b': 1}, 'c': '${a.b}'})", "c.a.b; c.c", ["c.a.b = 2", "c.d = 1"]),
    "tokenizers": (BACKEND, "b.encode('a')", ["b.enable_truncation(1)", "b.add_tokens(['c'])"]),
    "transformers": (TOKENIZER, "t(['a'], padding=True, truncation=True, max_length=4); t.decode([0])", ["t.add_tokens(['c'])", "t.padding_side = 'left'", "t.pad_token = 'a'"]),
}  # fmt: skip


@pytest.fixture
def imported(monkeypatch):
    def run(source):
        module = types.ModuleType("subject")
        module.__file__ = "/project/subject.py"
        monkeypatch.setitem(sys.modules, "subject", module)
        exec(IMPORTS + textwrap.dedent(source), vars(module))
        return module, Fingerprint([module], LIBRARIES)

    return run


@pytest.mark.parametrize("case", CASES)
def test_reading_is_no_change(imported, case):
    source, reading, _ = CASES[case]
    module, fingerprint = imported(source)
    exec(reading, vars(module))
    assert not fingerprint.has_changed()


@pytest.mark.parametrize("case", CASES)
def test_each_change_is_noticed(imported, case):
    source, _, changes = CASES[case]
    for change in changes:
        module, fingerprint = imported(source)
        assert not fingerprint.has_changed()
        exec(change, vars(module))
        assert fingerprint.has_changed(), change


@pytest.mark.parametrize("has_write_watch", [True, False])
def test_checksums_of_overlapping_ranges_follow_their_content(has_write_watch, monkeypatch):
    host = checksums.HostChecksums()
    if not has_write_watch:
        monkeypatch.setattr(host._watch, "protect", lambda pages: False)
    draw = random.Random(0)
    memory = numpy.zeros(2**22, dtype=numpy.uint8)
    views = [memory, memory[100 : 2**21], memory[2**20 + 5 :]]
    last_seen = {}
    with open("/dev/urandom", "rb", buffering=0) as noise:
        for _ in range(200):
            position = draw.randrange(len(memory))
            if draw.random() < 0.2:
                memory[position] += 1
            elif draw.random() < 0.2:
                noise.readinto(memory[position : position + 9])  # the kernel makes this write
            index = draw.randrange(len(views))
            content = views[index].tobytes()
            checksum = host.checksum(views[index].ctypes.data, len(content))
            old_content, old_checksum = last_seen.get(index, (content, checksum))
            assert (checksum == old_checksum) == (content == old_content)
            last_seen[index] = content, checksum


def test_another_process_s_write_to_shared_memory_is_noticed():
    shared = numpy.frombuffer(mmap.mmap(-1, 2**21), dtype=numpy.uint8)
    fingerprint = Fingerprint([shared], LIBRARIES)
    child = os.fork()
    if not child:
        shared[2**20] = 1
        os._exit(0)
    os.waitpid(child, 0)
    assert fingerprint.has_changed()


def test_the_checksum_for_devices_sees_signs_order_and_odd_bytes():
    def checksum(values):
        return checksums.device_checksum(values.view(torch.uint8))

    values = torch.arange(1.0, 9.0, dtype=torch.float64)
    odd_bytes = [torch.tensor([1, 2, 3, 4, last], dtype=torch.uint8) for last in (5, 6)]
    variants = [values, -values, values.flip(0), *odd_bytes, odd_bytes[0][:1]]
    assert len({checksum(variant) for variant in variants}) == len(variants)
    assert checksum(values) == checksum(values.clone())
