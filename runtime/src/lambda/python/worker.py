"""Runs one Python derivation for flowc, a request a line.

| Request                | Reply                                  |
|------------------------|----------------------------------------|
| `load {sources}`       | Whether the module keeps state         |
| `open {state}`         | null                                   |
| `read TRANSFORM {doc}` | The documents that it published        |
| `try TRANSFORM {doc}`  | The same, or a traceback as a string   |
| `commit`               | What `flush` and `start_commit` gave   |
| `reset`                | null                                   |

A reply is `+` and JSON, or `!` and a traceback as a JSON string, after which the worker ends.
"""

import asyncio
import json
import linecache
import os
import select
import signal
import sys
import traceback
import types
from collections.abc import AsyncIterator
from typing import Any, BinaryIO


def take_pipes() -> tuple[BinaryIO, BinaryIO]:
    """Moves the protocol off the standard streams, so that nothing a module prints can reach it."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return requests, replies


def start_watchdog(requests: BinaryIO, replies: BinaryIO) -> None:
    """Kills the worker's whole group once flowc or the worker has gone.

    It is a process, since a thread could not run while a module hangs in native code.
    """
    worker = os.getpid()
    if not hasattr(os, "fork") or os.fork() != 0:
        return
    try:
        replies.close()
        hangup = select.poll()
        hangup.register(requests, select.POLLHUP)
        while not hangup.poll(100) and os.getppid() == worker:
            pass
    finally:
        os.killpg(worker, signal.SIGKILL)


def add_module(name: str, source: str, filename: str) -> types.ModuleType:
    """Imports `source` as `name`, within packages that are made for it."""
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__, module.__path__ = filename, []
    if "." in name:
        parent, _, child = name.rpartition(".")
        setattr(add_module(parent, "", filename), child, module)
    if source:
        linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
        exec(compile(source, filename, "exec"), module.__dict__)  # noqa: S102
    return module


async def published(documents: AsyncIterator[Any]) -> str:
    if not hasattr(documents, "__aiter__"):
        name = getattr(documents, "__name__", "each method")
        getattr(documents, "close", lambda: None)()
        raise TypeError(f"{name} must be an `async def` that yields each Document")
    texts = []
    async for document in documents:
        if not hasattr(document, "model_dump_json"):
            raise TypeError(f"a method must yield a Document, not a {type(document).__name__}")
        texts.append(document.model_dump_json(by_alias=True))
    return f"[{','.join(texts)}]"


class Session:
    def __init__(self, sources: dict[str, Any]) -> None:
        self.types = add_module(sources["package"], sources["types"], "<generated types>")
        module = add_module("flow_derivation", sources["module"], sources["file"])
        self.subclass: Any = getattr(module, "Derivation", None)
        if self.subclass is None:
            raise TypeError("the module must define `class Derivation(IDerivation)`")
        self.transforms: list[list[str]] = sources["transforms"]
        self.derivation: Any = None

    def keeps_state(self) -> bool:
        own, base = self.subclass, self.types.IDerivation
        return own.flush is not base.flush or own.start_commit is not base.start_commit

    async def answer(self, verb: bytes, rest: bytes) -> str:
        request = self.types.Request
        if verb == b"try":
            try:
                return await self.answer(b"read", rest)
            except Exception as error:  # noqa: BLE001
                return json.dumps(describe(error))
        if verb == b"read":
            index, _, document = rest.partition(b" ")
            method, model = self.transforms[int(index)]
            fields = b'{"transform":%b,"doc":%b}' % (index, document)
            read = getattr(request, model).model_validate_json(fields)
            return await published(getattr(self.derivation, method)(read))
        if verb == b"commit":
            flushed = await published(self.derivation.flush())
            started = self.derivation.start_commit(request.StartCommit())
            state = started.state.model_dump_json() if started.state else "null"
            return f'{{"flushed":{flushed},"state":{state}}}'
        if self.derivation is not None:
            await self.derivation.reset()
        if verb == b"open":
            self.derivation = self.subclass(request.Open(state=json.loads(rest)))
        return "null"


def describe(error: BaseException) -> str:
    """The traceback, without the worker's own frames."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if frame.filename != __file__]
    return "".join(report.format()).rstrip()


async def serve(requests: BinaryIO, replies: BinaryIO) -> None:
    def reply(line: str) -> None:
        replies.write(f"{line}\n".encode())
        replies.flush()

    try:
        session = Session(json.loads(requests.readline().partition(b" ")[2]))
        reply(f"+{json.dumps(session.keeps_state())}")
        # The module's own tasks go on while flowc has nothing to ask.
        while batch := await asyncio.to_thread(read_batch, requests):
            for line in batch:
                verb, _, rest = line.partition(b" ")
                reply(f"+{await session.answer(verb, rest)}")
    except BaseException as error:  # noqa: BLE001
        reply(f"!{json.dumps(describe(error))}")


def read_batch(requests: BinaryIO) -> list[bytes]:
    """A batch ends with an empty line, and an empty batch ends the worker."""
    return list(iter(lambda: requests.readline().rstrip(), b""))


if __name__ == "__main__":
    pipes = take_pipes()
    start_watchdog(*pipes)
    asyncio.run(serve(*pipes))
