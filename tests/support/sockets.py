"""A listener on loopback that serves tpunb's messages, as a controller does."""

import asyncio
import contextlib
import threading

from tpunb.transport.link import listen
from tpunb.transport.peer import accept_peers


@contextlib.contextmanager
def serving(identity, greet):
    """Gives the listener's address, and a function that runs another on the listener's event loop."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    def on_loop(function):
        async def run():
            return function()

        return asyncio.run_coroutine_threadsafe(run(), loop).result(30)

    with listen("127.0.0.1") as listener:
        accepting = on_loop(lambda: loop.create_task(accept_peers(listener, identity, greet)))
        try:
            yield listener.getsockname(), on_loop
        finally:
            on_loop(accepting.cancel)
            on_loop(lambda: None)
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()
