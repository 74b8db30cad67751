"""A function in a copied value comes back as one that does the same."""

import dataclasses
import functools
import types

import jax
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

from tests.unit.protection.workers import Worker, put
from tpunb.backends.jax import copying
from tpunb.protection.likeness import likeness
from tpunb.transport.serialization import pack, unpack


def defined(code, module="__main__", **variables):
    """The `f` that the code defines in a module of that name."""
    namespace = vars(types.ModuleType(module)) | variables
    exec(code, namespace)
    return namespace["f"]


def pushed(code, **variables):
    return unpack(pack(defined(code, **variables), "f"), "f")


def rows(devices=range(4)):
    return put(np.zeros((4, 4)), "data", devices=devices).sharding


def jitted(**options):
    return jax.jit(defined("def f(x, n=1): return x + n"), **options)


def with_attribute(scale):
    return defined(f"def f(): return f.scale\nf.scale = {scale}")


def method_of_a_local_class(scale):
    class Scaler:
        def __call__(self):
            return scale

    return Scaler().__call__


@dataclasses.dataclass
class Config:
    width: int = 1


def with_extra(depth):
    config = Config()
    config.depth = depth
    return functools.partial(print, config)


def test_callables_that_differ_in_anything_are_not_alike():
    makers = [
        jitted,
        lambda: jitted(donate_argnums=0),
        lambda: jitted(donate_argnames="n"),
        lambda: jitted(static_argnums=1),
        lambda: jitted(keep_unused=True),
        lambda: jitted(compiler_options={"xla_embed_ir_in_executable": True}),
        lambda: jitted(in_shardings=(rows(), None)),
        lambda: jitted(in_shardings=(None, rows())),
        lambda: jitted(out_shardings=rows()),
        lambda: jitted(out_shardings=rows([3, 2, 1, 0])),
        lambda: jitted(out_shardings=Format(Layout((1, 0)), rows())),
        *(
            functools.partial(defined, f"f = lambda {code}")
            for code in ("x: x * 2", "x: x * 2.0", "y: y * 2", "*x: x * 2", "*, x: x * 2", "x: x * n")
        ),
        lambda: defined("f = lambda x: x * n", module="other"),
        lambda: defined("f = lambda x: x * n", __file__="script.py"),
        *(functools.partial(pushed, "f = lambda x: x * n", n=n) for n in (1, 2)),
        *(functools.partial(make, n) for make in (with_attribute, method_of_a_local_class, with_extra) for n in (1, 2)),
    ]
    once, again = ([likeness(make(), copying) for make in makers] for _ in range(2))
    assert once == again and None not in once and len(set(once)) == len(makers)


@pytest.mark.parametrize("donates", [False, True])
@pytest.mark.parametrize("has_name", [False, True])
def test_a_jitted_function_keeps_its_options_beside_a_namesake_with_others(store, donates, has_name):
    def make(is_donating):
        return jitted(static_argnums=1, out_shardings=rows(), donate_argnums=(0,) * is_donating)

    worker, function = Worker(store), make(donates)
    worker.around.namespace["f" if has_name else "g"] = function
    worker.copy({"step": function})
    worker.versions()
    worker = Worker(store)
    other = worker.around.namespace["f"] = make(not donates)
    step, x = worker.restore({"step": other})["step"], put(np.ones((4, 4), np.float32), "data") + 1
    assert step(x, 2).tolist() == [[4] * 4] * 4 and x.is_deleted() == donates
    assert donates or step(np.ones((4, 4), np.float32), 2).sharding == rows()
    with pytest.raises(ValueError, match="Non-hashable static"):
        step(np.ones((4, 4)), [2])
    worker = Worker(store)
    same = worker.around.namespace["f"] = make(donates)
    assert worker.restore()["step"] is same


def test_a_pushed_function_keeps_the_globals_that_it_has_brought(store):
    worker = Worker(store)
    worker.copy([pushed("f = lambda x: x * n", n=3)])
    worker.versions()
    assert Worker(store).restore([pushed("f = lambda x: x * n", n=4)])[0](2) == 6
