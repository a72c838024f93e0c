"""Runs one Python derivation for flowc. `mod.rs` has the protocol."""

import asyncio
import importlib.machinery
import importlib.util
import inspect
import json
import os
import sys
import traceback
import types
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, BinaryIO

ROOT = Path(__file__).parent.parent


def take_pipes() -> tuple[BinaryIO, BinaryIO]:
    """Moves the protocol off the standard streams, so that nothing a module prints can reach it."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return requests, replies


def add_package(name: str) -> types.ModuleType:
    """Makes an empty package, within others that are made for it."""
    package = sys.modules[name] = types.ModuleType(name)
    package.__path__ = []
    if "." in name:
        parent, _, child = name.rpartition(".")
        setattr(add_package(parent), child, package)
    return package


def load(name: str, path: Path) -> types.ModuleType:
    """Imports a file as a package, so that it can import those beside it relatively."""
    package, loader = add_package(name), importlib.machinery.SourceFileLoader(name, str(path))
    package.__spec__ = importlib.util.spec_from_loader(name, loader, is_package=True)
    package.__file__, package.__package__, package.__path__ = str(path), name, [str(path.parent)]
    loader.exec_module(package)
    return package


def arity(method: Any) -> int:
    """Estuary has added arguments to some methods, and a module may have either form."""
    return len(inspect.signature(method).parameters)


async def published(documents: AsyncIterator[Any]) -> list[str]:
    if not hasattr(documents, "__aiter__"):
        name = getattr(documents, "__name__", "each method")
        getattr(documents, "close", lambda: None)()
        raise TypeError(f"{name} must be an `async def` that yields each Document")
    texts = []
    async for document in documents:
        if not hasattr(document, "model_dump_json"):
            raise TypeError(f"a method must yield a Document, not a {type(document).__name__}")
        texts.append(document.model_dump_json(by_alias=True))
    return texts


class Session:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.types = load(settings["types"], ROOT / "flow_generated" / "types.py")
        module = load("flow_derivation", ROOT / settings["entry"])
        self.subclass: Any = getattr(module, "Derivation", None)
        if self.subclass is None:
            raise TypeError("the module must define `class Derivation(IDerivation)`")
        self.methods: list[dict[str, Any]] = settings["methods"]
        self.config: dict[str, Any] = settings["config"]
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
            method = self.methods[int(index)]
            fields = b'{"transform":%b,"doc":%b}' % (index, document)
            read = getattr(request, method["read"]).model_validate_json(fields)
            return f"[{','.join(await published(getattr(self.derivation, method['name'])(read)))}]"
        if verb == b"commit":
            return await self.commit()
        if self.derivation is not None:
            await self.derivation.reset()
        if verb == b"open":
            config, resource = self.subclass._settings
            resources = [resource.model_validate(each["resource"] or {}) for each in self.methods]
            given = [request.Open(state=json.loads(rest), resources=resources)]
            given += [config.model_validate(self.config)] if arity(self.subclass) > 1 else []
            self.derivation = self.subclass(*given)
        return "null"

    async def commit(self) -> str:
        flush, documents, updates = self.derivation.flush, [], []
        patches: list[Any] = []
        while True:
            flushed = self.types.Response.Flushed()
            documents += await published(flush(*[patches, flushed][: arity(flush)]))
            updates += [flushed.state.model_dump_json()] if flushed.state else []
            patches = [flushed.state.updated] if flushed.state else []
            if not flushed.more:
                break
        started = self.derivation.start_commit(self.types.Request.StartCommit())
        updates += [started.state.model_dump_json()] if started.state else []
        return f'{{"flushed":[{",".join(documents)}],"updates":[{",".join(updates)}]}}'


def is_own(filename: str) -> bool:
    return filename == __file__ or filename.startswith("<frozen importlib")


def describe(error: BaseException) -> str:
    """The traceback, without the worker's own frames."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [each for each in report.stack if not is_own(each.filename)]
    return "".join(report.format()).replace(f"{ROOT}{os.sep}", "").rstrip()


async def serve(requests: BinaryIO, replies: BinaryIO) -> None:
    settings = json.loads(requests.readline().partition(b" ")[2])

    def reply(line: str) -> None:
        replies.write(f"{settings['mark']}{line}\n".encode())
        replies.flush()

    try:
        session = Session(settings)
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
    asyncio.run(serve(*take_pipes()))
