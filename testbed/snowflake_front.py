"""Serves `fakesnow` with two repairs: results in JSON rather than Arrow, and MERGE in a transaction.

Usage: snowflake_front.py PORT

`/control` gives the statements that have run, and can have a later one refused.
"""

import base64
import gzip
import json
import sys
from typing import Any

import pyarrow
import uvicorn
from fakesnow import info_schema
from fakesnow.server import query_request, routes
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

record_comment = info_schema.insert_table_comment_sql
statements: list[str] = []
refusals: list[tuple[str, int, str]] = []


def record_real_comment(catalog: str, schema: str, table: str, comment: str) -> str:
    """A MERGE makes a scratch table, whose comment would be a write to a second database."""
    is_scratch = table.upper() == "MERGE_CANDIDATES"
    return "SELECT 1" if is_scratch else str(record_comment(catalog, schema, table, comment))


async def control(request: Any) -> Any:
    if refusal := (await request.json()).get("refuse"):
        refusals.append(refusal)
    answer = JSONResponse(statements)
    statements.clear()
    return answer


def refusal_of(sql: str) -> Any:
    if not refusals or refusals[0][0] not in sql:
        return None
    words, after, code = refusals.pop(0)
    if after > 0:
        refusals.insert(0, (words, after - 1, code))
        return None
    body = {"success": False, "code": code, "message": "refused by the test", "data": None}
    return JSONResponse(body, status_code=int(code) if len(code) == 3 else 200)


async def query(request: Any) -> Any:
    sent = await request.body()
    is_compressed = request.headers.get("Content-Encoding") == "gzip"
    sql = json.loads(gzip.decompress(sent) if is_compressed else sent)["sqlText"]
    if refusal := refusal_of(sql):
        return refusal
    statements.append(sql[:1000])
    response = await query_request(request)
    body = json.loads(bytes(response.body))
    data = body["data"] or {}
    if data.get("queryResultFormat") == "arrow":
        stream = base64.b64decode(data.pop("rowsetBase64"))
        columns = pyarrow.ipc.open_stream(stream).read_all().columns if stream else []
        rows = zip(*(column.to_pylist() for column in columns), strict=True)
        data["rowset"] = [[None if value is None else str(value) for value in row] for row in rows]
        data["queryResultFormat"] = "json"
    return JSONResponse(body, status_code=response.status_code)


info_schema.insert_table_comment_sql = record_real_comment
converting = Route("/queries/v1/query-request", query, methods=["POST"])
app = Starlette(routes=[converting, Route("/control", control, methods=["POST"]), *routes])
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]))
