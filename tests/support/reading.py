"""Counts what a host copies from its devices."""

# Run on the hosts. On a CPU, NumPy takes a JAX array through its buffer, so JAX itself can't be asked.
COUNT_READS = """
import contextlib, unittest.mock
def count_reads():
    sizes, stack = [], contextlib.ExitStack()
    for name in ("asarray", "array"):
        def counting(value, *args, convert=getattr(np, name), **options):
            if isinstance(value, jax.Array):
                sizes.append(value.nbytes)
            return convert(value, *args, **options)
        stack.enter_context(unittest.mock.patch.object(np, name, counting))
    return lambda: stack.close() or sum(sizes)
"""


def bytes_read(tpu, work):
    """Gives what `work()` returns, and the bytes that all hosts have read from their devices meanwhile."""
    tpu.run(COUNT_READS + "stop_counting = count_reads()")
    try:
        result = work()
    finally:
        total = sum(tpu.eval("stop_counting()"))
    return result, total
