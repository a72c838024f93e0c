"""Serves `fakesnow` with two repairs: results in JSON rather than Arrow, and MERGE in a transaction.

Usage: snowflake_front.py PORT
"""

import base64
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


def record_real_comment(catalog: str, schema: str, table: str, comment: str) -> str:
    """A MERGE makes a scratch table, whose comment would be a write to a second database."""
    is_scratch = table.upper() == "MERGE_CANDIDATES"
    return "SELECT 1" if is_scratch else str(record_comment(catalog, schema, table, comment))


async def query(request: Any) -> Any:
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
uvicorn.run(Starlette(routes=[converting, *routes]), host="127.0.0.1", port=int(sys.argv[1]))
