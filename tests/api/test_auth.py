"""A web page must not be able to call a service that has no API key."""

import pytest
from fastapi.testclient import TestClient

from thoughtbeam.api.routes import build_app
from thoughtbeam.settings import Settings


def make_client(host):
    return TestClient(build_app(service=None, settings=Settings(model="a/b")), base_url=f"http://{host}")


def test_rebound_host_name_is_refused():
    assert make_client("localhost:8000").get("/v1/models").status_code == 200
    assert make_client("rebound.example").get("/v1/models").status_code == 401


def test_body_that_a_form_could_send_is_refused():
    response = make_client("127.0.0.1").post(
        "/v1/solve", content='{"question": "Why?"}', headers={"Content-Type": "text/plain"}
    )
    assert response.status_code == 400 and "application/json" in response.text


def test_page_from_another_origin_is_refused():
    for origin, status in {"http://localhost:8000": 200, "http://localhost:3000": 401, "null": 401}.items():
        assert (
            make_client("localhost:8000").get("/v1/models", headers={"Origin": origin}).status_code == status
        )


def test_every_route_but_health_and_the_page_needs_the_key():
    app = build_app(service=None, settings=Settings(model="a/b", api_key="sesame"))
    routes = [
        (method, route.path)
        for route in app.routes
        for method in route.methods
        if route.path not in ("/", "/healthz")
    ]
    assert len(routes) > 6
    assert {TestClient(app).request(*route).status_code for route in routes} == {401}


@pytest.mark.parametrize(
    "name", ["model", "scorer", "policies", "embedder", "vllm", "chat_template", "every_token"]
)
@pytest.mark.anyio
async def test_request_cannot_name_a_file_or_code(start_http_service, name):
    service = await start_http_service()
    response = await service.http.post("/v1/solve", json={"question": "Why?", name: "os:system"})
    assert response.status_code == 400 and f"unknown option '{name}'" in response.text
