"""The live page in headless Chromium, against the real HTTP routes and coordinator."""

import pytest
from playwright.async_api import expect

from thoughtbeam.errors import ReplicaLost, ThoughtbeamError

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

MARKUP = "</script><img src=x onerror=alert(1)>"
LONG_SEARCH = {"seconds": 0.01, "length": 3000}


async def submit_question(page, question="Why?"):
    await page.get_by_label("Question").fill(question)
    await page.get_by_role("button", name="Solve").click()


async def get_traces(page):
    return await page.evaluate("view.state.traces")


def has_completed_and_running_lanes(event):
    return {"completed", None} <= {lane.status for lane in event.lanes or ()} and bool(event.votes)


async def start_paused_search(start_gateway, page):
    """Return a gateway whose stream is paused while some traces have voted and others run."""
    gateway = await start_gateway({"seconds": 0.004})
    gateway.coordinator.options = {"method": "majority", "traces": 12, "seed": 1}
    gateway.coordinator.should_pause = has_completed_and_running_lanes
    await page.goto(gateway.url)
    await submit_question(page)
    await expect(page.locator("#votes li").first).to_be_visible()
    await expect(page.locator("#counts")).to_contain_text("running of")
    return gateway


async def assert_stopped_and_readable(page, click_lane, reason):
    await expect(page.locator("#counts")).to_contain_text(f"Stopped because {reason}: 12 traces")
    await expect(page.locator("#answer")).to_contain_text("Unfinished vote")
    await expect(page.locator("#thoughts")).to_contain_text("\\boxed{")
    traces = await get_traces(page)
    assert {trace["status"] for trace in traces} == {"completed", "stopped"}
    await click_lane(next(trace["id"] for trace in traces if trace["status"] == "stopped"))
    await expect(page.locator("#trace-status")).to_contain_text(f"when the search ended, because {reason}")
    await expect(page.locator("#thoughts")).to_contain_text("were not received")


async def test_key_prompt_rejects_wrong_key_and_accepts_right_key(start_gateway, page):
    gateway = await start_gateway(api_key="sésame-钥匙")
    await page.goto(gateway.url)
    await expect(page.locator("#error")).to_have_text("This service needs an API key.")
    await expect(page.get_by_label("API key")).to_be_focused()
    await page.get_by_label("API key").fill("wrong")
    await submit_question(page)
    await expect(page.locator("#error")).to_have_text("That API key is wrong.")
    assert gateway.coordinator.queries == []

    await page.get_by_label("API key").fill("sésame-钥匙")
    await page.get_by_label("API key").press("Enter")
    await expect(page.locator("#answer")).to_contain_text("Answer: ")
    await expect(page.locator("#error")).to_be_empty()
    await expect(page.get_by_label("Method")).to_contain_text("gambit")
    assert await page.evaluate("[localStorage.length, sessionStorage.length, document.cookie]") == [0, 0, ""]


async def test_refusal_that_no_key_would_fix_shows_no_key_prompt(start_gateway, page):
    async def send_from_another_origin(route):
        await route.fulfill(response=await route.fetch(headers={"Origin": "http://127.0.0.1"}))

    gateway = await start_gateway()
    await page.route("**/v1/status", send_from_another_origin)
    await page.goto(gateway.url)
    await expect(page.locator("#error")).to_contain_text("another origin")
    await expect(page.get_by_label("API key")).to_be_hidden()


async def test_search_is_drawn_live_and_model_text_stays_text(start_gateway, page, click_lane):
    gateway = await start_gateway({"length": 200, "ending": f"{MARKUP} \\boxed{{<b>7</b>}}"})
    gateway.coordinator.should_pause = lambda event: event.usage.generated_tokens > 0
    await page.goto(gateway.url)
    await submit_question(page, MARKUP)
    await expect(page.locator("#counts")).to_contain_text("running of")
    await page.wait_for_function("() => view.state.traces.some(trace => !trace.status && trace.spans.length)")
    await page.get_by_label("Question").fill("Edited during the search")
    gateway.coordinator.resume()
    await expect(page.locator("#answer")).to_contain_text("Answer: <b>7</b>")
    await expect(page.locator("#asked")).to_have_text(MARKUP)
    await expect(page.locator("#thoughts")).to_contain_text(MARKUP)
    assert await page.locator("img, #answer b, #votes b").count() == 0

    traces = await get_traces(page)
    await click_lane(next(trace["id"] for trace in traces if trace["status"] == "pruned"))
    await expect(page.locator("#trace-status")).to_contain_text("It was pruned in round")
    await click_lane(traces[-1]["id"])
    await expect(page.locator("#thoughts li").first).to_contain_text("from trace")


async def test_stop_leaves_finished_traces_readable(start_gateway, page, click_lane):
    await start_paused_search(start_gateway, page)
    await page.get_by_role("button", name="Stop").click()
    await assert_stopped_and_readable(page, click_lane, "you pressed Stop")
    await expect(page.locator("#error")).to_be_empty()


async def test_cut_stream_leaves_finished_traces_readable(start_gateway, page, click_lane):
    gateway = await start_paused_search(start_gateway, page)
    gateway.abort_connections()
    await expect(page.locator("#error")).to_contain_text("The connection to the service was lost")
    await assert_stopped_and_readable(page, click_lane, "the connection was lost")


async def test_error_event_leaves_finished_traces_readable(start_gateway, page, click_lane):
    gateway = await start_paused_search(start_gateway, page)
    gateway.coordinator.resume(ThoughtbeamError(f"the method failed: {MARKUP}"))
    await expect(page.locator("#error")).to_have_text(f"the method failed: {MARKUP}")
    await assert_stopped_and_readable(page, click_lane, "of an error")


async def test_lost_coordinator_replaces_traces_of_first_run(start_gateway, page, click_lane):
    gateway = await start_paused_search(start_gateway, page)
    await click_lane(11)
    gateway.coordinator.options |= {"traces": 3, "seed": 2}
    gateway.coordinator.resume(ReplicaLost("lost"), should_pause=lambda event: bool(event.lanes))
    await expect(page.locator("#notice")).to_have_text("The service restarted, so the search started again.")
    await expect(page.locator("#counts")).to_contain_text("running of 3 traces")
    await expect(page.locator("#trace-title")).to_be_empty()
    for trace in await get_traces(page):
        assert trace["status"] or sum(token_count for token_count, _ in trace["spans"]) == trace["tokens"]

    gateway.coordinator.resume()
    await expect(page.locator("#counts")).to_contain_text("majority: 3 traces")
    await expect(page.locator("#counts")).to_contain_text("the token count is incomplete")
    await expect(page.locator("#asked")).to_have_text("Why?")


async def test_restart_is_detected_when_counters_have_already_caught_up(start_gateway, page):
    await start_paused_search(start_gateway, page)
    is_restart = await page.evaluate(
        """() => {
            const { state } = view, later = { ...state.event, seconds: state.event.seconds + 9 };
            const running = state.traces.filter(trace => trace.status === null);
            const withoutFirst = [...running.slice(1), { id: state.traces.length, status: null }];
            const laneLists = [running, state.traces, withoutFirst];
            return laneLists.map(lanes => state.isRestart({ ...later, lanes }));
        }"""
    )
    assert is_restart == [False, True, True]


async def test_events_reduced_for_slow_reader_are_not_mistaken_for_restart(start_gateway, page):
    def drop_running_lanes(event):
        ended_lanes = [lane for lane in event.lanes or () if lane.status]
        return event.model_copy(update={"lanes": ended_lanes}) if ended_lanes else None

    gateway = await start_gateway({"length": 200, "seconds": 0.002})
    gateway.coordinator.options = {"traces": 16, "seed": 1}
    gateway.coordinator.transform_progress = drop_running_lanes
    gateway.coordinator.should_pause = lambda event: event.completed >= 3
    await page.goto(gateway.url)
    await submit_question(page)
    await page.wait_for_function("() => view.state?.event.completed >= 3")
    assert [trace["status"] for trace in await get_traces(page)].count("completed") >= 3
    gateway.coordinator.resume()
    await expect(page.locator("#answer")).to_contain_text("Answer: ")
    await expect(page.locator("#notice")).to_be_empty()


async def test_page_recovers_after_server_stops_and_starts(start_gateway, page, click_lane):
    gateway = await start_paused_search(start_gateway, page)
    await gateway.stop()
    await expect(page.locator("#error")).to_contain_text("The connection to the service was lost")
    await submit_question(page, "Second?")
    await expect(page.locator("#error")).to_contain_text("Cannot reach the service at 127.0.0.1:")
    await expect(page.locator("#asked")).to_have_text("Why?")
    await assert_stopped_and_readable(page, click_lane, "the connection was lost")

    gateway.coordinator.should_pause = lambda event: False
    gateway.start()
    await submit_question(page, "Third?")
    await expect(page.locator("#answer")).to_contain_text("Answer: ")
    await expect(page.locator("#asked")).to_have_text("Third?")
    await expect(page.locator("#error")).to_be_empty()


async def test_thoughts_inherited_from_running_ancestor_are_marked_as_missing(
    start_gateway, page, click_lane
):
    def find_ended_child_of_running_parent(lanes):
        running = {lane["id"]: lane for lane in lanes if lane["status"] is None}
        for lane in lanes:
            parent = running.get(lane["parent"])
            if lane["thoughts"] and parent and lane["fork_at"] > parent["fork_at"]:
                return lane

    lanes = []

    def should_pause(event):
        lanes[:] = event.model_dump()["lanes"] or []
        return bool(find_ended_child_of_running_parent(lanes))

    gateway = await start_gateway({"length": 200, "seconds": 0.002})
    gateway.coordinator.options = {"traces": 16, "seed": 1}
    gateway.coordinator.should_pause = should_pause
    await page.goto(gateway.url)
    await submit_question(page)
    await gateway.cluster.wait_until(lambda: find_ended_child_of_running_parent(lanes))
    child = find_ended_child_of_running_parent(lanes)
    await page.wait_for_function("id => view.state?.traces[id]?.thoughts", arg=child["id"])
    await click_lane(child["id"])
    await expect(page.locator("#thoughts")).to_contain_text(f"from trace {child['parent']} appear when")
    await page.get_by_role("button", name="Stop").click()
    await expect(page.locator("#thoughts")).to_contain_text(f"from trace {child['parent']} were not received")
    await expect(page.locator("#thoughts")).to_contain_text(child["thoughts"][-1]["text"].strip())


async def test_double_click_starts_one_search_and_stop_frees_its_traces(start_gateway, page):
    gateway = await start_gateway(LONG_SEARCH)
    await page.goto(gateway.url)
    await page.get_by_label("Method").select_option("auto")
    await page.get_by_label("Effort").select_option("high")
    await page.get_by_label("Question").fill("Why?")
    await page.get_by_role("button", name="Solve").dblclick(delay=50)
    await expect(page.locator("#counts")).to_contain_text("8 running")
    await page.get_by_role("button", name="Stop").dblclick(delay=50)
    await gateway.cluster.wait_until_idle()
    assert [query.effort for query in gateway.coordinator.queries] == ["high"]


async def test_form_defaults_to_options_of_operator(start_gateway, page):
    gateway = await start_gateway(default_options={"method": "step", "traces": 3})
    await page.goto(gateway.url)
    await expect(page.get_by_label("Method")).to_contain_text("gambit")
    await submit_question(page)
    await expect(page.locator("#counts")).to_contain_text("step: 3 traces")


async def test_refused_question_keeps_last_result(start_gateway, page):
    gateway = await start_gateway()
    await page.goto(gateway.url)
    await page.get_by_label("Question").fill("Why?")
    await page.keyboard.press("Control+Enter")
    await expect(page.locator("#answer")).to_contain_text("Answer: ")
    expected = await page.locator("main").text_content()

    await page.get_by_label("Question").fill("a" * 5000)
    await page.get_by_role("button", name="Solve").dblclick(delay=100)
    await expect(page.locator("#error")).to_contain_text("too long for the model's context")
    assert await page.locator("main").text_content() == expected
    assert len(gateway.coordinator.queries) == 2


async def test_search_that_fails_in_queue_keeps_last_result(start_gateway, page):
    gateway = await start_gateway({"slots": 8, "seconds": 0.002})
    await page.goto(gateway.url)
    await submit_question(page)
    await expect(page.locator("#answer")).to_contain_text("Answer: ")
    expected = await page.locator("main").text_content()

    gateway.cluster.decoders[0].length = 3000
    blocker = gateway.cluster.start_search(method="majority", traces=64, max_tokens=4000)
    await gateway.cluster.wait_until(lambda: gateway.cluster.coordinator.get_status().searches)
    gateway.coordinator.should_pause = lambda event: True
    await submit_question(page, "Queued?")
    await expect(page.locator("#notice")).to_have_text("Waiting for engine capacity…")
    gateway.coordinator.resume(ThoughtbeamError("failed in the queue"))
    await expect(page.locator("#error")).to_have_text("failed in the queue")
    blocker.cancel()
    assert await page.locator("main").text_content() == expected


async def test_hanging_status_is_reported_and_does_not_block_solve_or_stop(start_gateway, page):
    gateway = await start_gateway(LONG_SEARCH)
    await page.clock.install()
    await page.route("**/v1/status", lambda route: None)
    await page.goto(gateway.url)
    await page.clock.fast_forward(16_000)
    await expect(page.locator("#error")).to_have_text("The service did not respond within 15 seconds.")
    await submit_question(page)
    await expect(page.locator("#counts")).to_contain_text("running of")
    await page.get_by_role("button", name="Stop").click()
    await expect(page.locator("#counts")).to_contain_text("Stopped because you pressed Stop")
    await gateway.cluster.wait_until_idle()


async def test_hanging_solve_is_reported_and_can_be_stopped(start_gateway, page):
    gateway = await start_gateway()
    await page.clock.install()
    await page.route("**/v1/solve", lambda route: None)
    await page.goto(gateway.url)
    await submit_question(page)
    await page.clock.fast_forward(11_000)
    await expect(page.locator("#notice")).to_contain_text("The service has sent nothing for 10 seconds")
    await page.get_by_role("button", name="Stop").click()
    await expect(page.locator("#notice")).to_have_text("Stopped before the search started.")
    await expect(page.get_by_role("button", name="Solve")).to_be_enabled()


async def test_answer_is_in_first_screen_of_phone(start_gateway, page):
    gateway = await start_gateway(api_key="sesame")
    await page.goto(gateway.url)
    await page.get_by_label("API key").fill("sesame")
    await submit_question(page, "A long question. " * 60 + "x" * 200)
    await expect(page.locator("#answer")).to_contain_text("Answer: ")
    for width, height in (320, 568), (390, 664), (667, 375), (844, 390):
        await page.set_viewport_size({"width": width, "height": height})
        await page.evaluate("scrollTo(0, 0)")
        await expect(page.locator("#answer")).to_be_in_viewport(ratio=1)
        assert await page.evaluate("document.documentElement.scrollWidth") <= width


async def test_background_search_is_reopened_by_its_address_and_by_its_id(start_gateway, page, sqlite_url):
    gateway = await start_gateway(
        LONG_SEARCH | {"length": 200, "seconds": 0.2}, database_url=sqlite_url, api_key="sesame"
    )

    async def enter_key():
        await page.get_by_label("API key").fill("sesame")
        await page.get_by_label("API key").blur()

    await page.goto(gateway.url)
    await enter_key()
    await page.get_by_label("Background").check()
    await submit_question(page, MARKUP)
    await expect(page.locator("#notice")).to_have_text("The search continues if you close this page.")
    search_id = await page.get_by_label("Search id").input_value()
    assert page.url == f"{gateway.url}/#{search_id}"

    await page.reload()
    await enter_key()
    await expect(page.locator("#counts")).to_contain_text("running of")
    gateway.cluster.decoders[0].seconds = 0
    await expect(page.get_by_role("button", name="Solve")).to_be_enabled()
    answer = await page.locator("#answer").text_content()

    await page.goto(gateway.url)
    await enter_key()
    await page.get_by_label("Search id").fill("unknown")
    await page.get_by_label("Search id").press("Enter")
    await expect(page.locator("#error")).to_contain_text("there is no background search")
    await page.get_by_label("Search id").fill(search_id)
    await page.get_by_label("Search id").press("Enter")
    await expect(page.locator("#answer")).to_have_text(answer)
    await expect(page.locator("#asked")).to_have_text(MARKUP)
    await expect(page.locator("#thoughts")).to_contain_text("\\boxed{")


async def test_stop_cancels_a_background_search(start_gateway, page, sqlite_url):
    gateway = await start_gateway(LONG_SEARCH, database_url=sqlite_url)
    await page.goto(gateway.url)
    await page.get_by_label("Background").check()
    await submit_question(page)
    await expect(page.locator("#counts")).to_contain_text("running of")
    await page.get_by_role("button", name="Stop").click()
    await gateway.cluster.wait_until_idle()
    await page.reload()
    await expect(page.locator("#error")).to_have_text("the search was cancelled")
