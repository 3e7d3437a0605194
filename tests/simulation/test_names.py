"""Every name and keyword that the simulation offers is CuPy's own."""

import inspect
import re
from types import SimpleNamespace

import pytest

from tests.simulation import arrays, cupy, kernels

real_cupy = pytest.importorskip("cupy", reason="needs CuPy; `make test-rapids` runs it")

PYTHON_OWN = {*vars(type("Plain", (), {})), "__hash__", "__slotnames__", "__firstlineno__", "__static_attributes__"}


def offered(ours, theirs, path):
    yield path, ours, theirs
    if isinstance(ours, SimpleNamespace | type):
        for name, value in vars(ours).items():
            if name not in PYTHON_OWN and (not name.startswith("_") or name.endswith("__")):
                assert hasattr(theirs, name), f"{path}.{name}"
                yield from offered(getattr(value, "__func__", value), getattr(theirs, name), f"{path}.{name}")


def parameters(real):
    """The names that a real callable takes. Cython puts some signatures only in the docstring."""
    try:
        found = [
            name for name, one in inspect.signature(real).parameters.items() if name[0] != "_" and "*" not in str(one)
        ]
    except ValueError:
        found = []
    stated = re.search(r"\w\((.*)\)", (real.__doc__ or "").strip().partition("\n\n")[0], re.DOTALL)
    if not found and stated:
        found = [re.findall(r"\w+", one.split("=")[0])[-1] for one in stated[1].split(",") if re.search(r"\w", one)]
    return [name for name in found if name not in ("self", "cls")]


def test_names_and_keywords_exist_in_cupy():
    found = [*offered(cupy.module, real_cupy, "cupy"), *offered(kernels.RawKernel, real_cupy.RawKernel, "RawKernel")]
    assert len(found) > 120
    unknown = {}
    for path, ours, theirs in found:
        name = path.rpartition(".")[2]
        if path == f"cupy.{name}" and name in arrays.KEYWORDS:
            keywords = list(arrays.KEYWORDS[name])
        elif callable(ours) and (not name.startswith("__") or name == "__dlpack__"):
            own = inspect.signature(ours).parameters.values()
            keywords = [one.name for one in own if one.default is not one.empty or one.kind == one.KEYWORD_ONLY]
        else:
            continue
        if missing := [keyword for keyword in keywords if keyword not in parameters(theirs)]:
            unknown[path] = missing
    assert unknown == {}


def test_a_name_that_cupy_lacks_would_be_noticed():
    with pytest.raises(AssertionError, match=r"cupy\.cuda\.wait"):
        list(offered(SimpleNamespace(cuda=SimpleNamespace(wait=print)), real_cupy, "cupy"))
    assert "side" in parameters(real_cupy.searchsorted)
    assert "blocking" not in parameters(real_cupy.cuda.Stream)


def test_cupy_still_adds_the_compiler_options_that_the_tests_assume():
    from tests.simulation import nvrtc

    source = inspect.getsource(real_cupy.cuda.compiler)
    assert [option for option in nvrtc.ADDED_BY_CUPY if option not in source] == []
