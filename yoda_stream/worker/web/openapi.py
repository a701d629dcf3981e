"""The OpenAPI description of the read API."""

from typing import Annotated, Any

import msgspec

from yoda_stream.worker.web import bodies
from yoda_stream.worker.web.messages import MAX_BODY_BYTES

_ERROR_DESCRIPTIONS = {
    "400": "The request is invalid.",
    "401": "The token is missing or wrong.",
    "403": "No token is set and the call is not local, a page names a user, or events are off.",
    "413": f"The body is over {MAX_BODY_BYTES} bytes.",
    "503": "The worker is still loading, or Kafka did not acknowledge the events.",
}


def build_openapi_document() -> dict[str, Any]:
    """Return the OpenAPI 3.1 document, with schemas derived from `bodies`."""
    event_batch = Annotated[list[bodies.Event], msgspec.Meta(max_length=bodies.MAX_EVENTS)]
    body_types = [
        bodies.PageRequest,
        bodies.RankRequest,
        bodies.Answer,
        bodies.Event | event_batch,
        bodies.Receipt,
        bodies.Error,
    ]
    (page, ranking, response, events, receipt, error), schemas = msgspec.json.schema_components(
        body_types, ref_template="#/components/schemas/{name}"
    )

    def describe_content(schema: object) -> dict[str, object]:
        return {"content": {"application/json": {"schema": schema}}}

    def describe_operation(
        name: str, summary: str, scope: str, status: str, response_schema: object
    ) -> dict[str, Any]:
        errors = {
            code: {"description": text} | describe_content(error)
            for code, text in _ERROR_DESCRIPTIONS.items()
        }
        return {
            "operationId": name,
            "summary": summary,
            "security": [{scope: []}],
            "responses": {status: {"description": "Done."} | describe_content(response_schema)}
            | errors,
        }

    options = schemas["PageRequest"]["properties"]
    parameters = [
        {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}},
        *(
            {"name": name, "in": "query"}
            | (describe_content(options[name]) if name == "filter" else {"schema": options[name]})
            for name in bodies.ListOptions.__struct_fields__
        ),
    ]
    session_operation = describe_operation(
        "listForSession", "The list for a session.", "read", "200", response
    )
    user_operation = describe_operation(
        "listForUser", "The list for a user, from their profile.", "user", "200", response
    )
    page_operation = describe_operation(
        "listForPage", "A list for a page; stores nothing.", "read", "200", response
    )
    rank_operation = describe_operation(
        "rankItems", "All the given items, best first; stores nothing.", "read", "200", response
    )
    publish_operation = describe_operation(
        "publishEvents", "Publish clicks. Off by default.", "write", "202", receipt
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": "yoda-stream", "version": "1"},
        "paths": {
            "/v1/sessions/{id}/recommendations": {
                "get": session_operation | {"parameters": parameters}
            },
            "/v1/users/{id}/recommendations": {"get": user_operation | {"parameters": parameters}},
            "/v1/recommendations": {
                "post": page_operation
                | {"requestBody": {"required": True} | describe_content(page)}
            },
            "/v1/rank": {
                "post": rank_operation
                | {"requestBody": {"required": True} | describe_content(ranking)}
            },
            "/v1/events": {
                "post": publish_operation
                | {"requestBody": {"required": True} | describe_content(events)}
            },
        },
        "components": {
            "schemas": schemas,
            "securitySchemes": {
                scope: {"type": "http", "scheme": "bearer"} for scope in ("read", "write", "user")
            },
        },
    }
