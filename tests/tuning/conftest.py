import pytest

from torch_convfind.algorithms import registry
from torch_convfind.search import rank


@pytest.fixture(autouse=True)
def _few_solvers(fresh, monkeypatch):
    """An empty cache, and only `aten` and `direct`, so that these tests are quick and outlive new solvers."""
    monkeypatch.setattr(registry, "_solvers", {name: registry.get_solver(name) for name in ("aten", "direct")})


@pytest.fixture
def finds(monkeypatch):
    """The problem of each Find that times anything in this process."""
    problems, time = [], rank._time
    monkeypatch.setattr(rank, "_time", lambda contest: problems.append(contest.problem) or time(contest))
    return problems
