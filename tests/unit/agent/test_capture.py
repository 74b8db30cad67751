"""What is known of a worker's output when it has died."""

import asyncio
import os

from tpunb.agent.capture import Capture
from tpunb.agent.log_buffer import LogBuffer
from tpunb.protocol import pipe
from tpunb.protocol.requests import Reply
from tpunb.transport.messages import dispatch


def after(*events):
    async def play():
        capture = Capture(LogBuffer(), 100, lambda _: None)
        for event in events:
            if isinstance(event, bytes):
                os.write(capture.stderr, event)
                capture._read_stderr()
            else:
                dispatch(capture, event)
        capture.close()
        return capture

    return asyncio.run(play())


BEGAN, ENDED = pipe.Began("request", False), pipe.Ended(Reply())


def test_the_last_output_is_that_of_the_requests_that_were_running():
    capture = after(b"start ", BEGAN, b"old ", ENDED, BEGAN, b"run ", BEGAN, b"beside ", ENDED, BEGAN, b"dying")
    assert capture.last_output() == "run dying" and not capture.has_followed_a_peer
    assert after(b"start ", BEGAN, b"old ", ENDED, b"thread").last_output() == "thread"


def test_a_worker_has_followed_a_peer_even_if_its_request_has_ended_first():
    assert after(BEGAN, b"the JAX distributed service ", b"detected fatal errors", ENDED).has_followed_a_peer


def test_what_is_hidden_from_the_user_is_not_read_for_metrics():
    gloo = b"[Gloo] Rank 1 is connected to 3 peer ranks. Expected number of connected peer ranks is : 3\n"

    async def play():
        echoes, capture = [], Capture(LogBuffer(), 100, lambda _: None)
        capture.to_worker = echoes.append
        dispatch(capture, BEGAN), dispatch(capture, pipe.WantEcho(True))
        os.write(capture.stdout, gloo + b"loss: 2\n")
        capture.close()
        return b"".join(echo.data for echo in echoes)

    assert asyncio.run(play()) == b"loss: 2\n"
