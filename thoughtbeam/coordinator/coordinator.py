"""Owns every search. `Coordinator._run_job` is the path of a request."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from hashlib import blake2b
from importlib.metadata import distributions

from thoughtbeam.answers import find_choices
from thoughtbeam.coordinator.admission import Admission
from thoughtbeam.coordinator.background import BackgroundSearches
from thoughtbeam.coordinator.background_job import BackgroundJob
from thoughtbeam.coordinator.background_runner import BackgroundRunner
from thoughtbeam.coordinator.defaults import Defaults, select_tuning
from thoughtbeam.coordinator.distiller_slots import DistillerLease, DistillerSlotAllocator
from thoughtbeam.coordinator.engine_pool import EnginePool
from thoughtbeam.coordinator.failures import attribute_errors
from thoughtbeam.coordinator.jobs import Job, Jobs
from thoughtbeam.coordinator.metrics import Metrics
from thoughtbeam.coordinator.service_options import ServiceOptions
from thoughtbeam.coordinator.store.database import Database
from thoughtbeam.coordinator.store.payloads import SearchPlan
from thoughtbeam.coordinator.store.searches import SearchStore, StoredState
from thoughtbeam.engine.protocol import get_first_key
from thoughtbeam.errors import ContextLengthExceeded, Expired, InvalidInput, StartupError, Unavailable
from thoughtbeam.models.embedder import Embedder
from thoughtbeam.models.files import ModelFiles
from thoughtbeam.models.tokenizer import ChatTokenizer
from thoughtbeam.models.trace_reader import TraceReader, get_reasoning_format
from thoughtbeam.models.tuning_file import load_tuning
from thoughtbeam.policies.registry import load_methods
from thoughtbeam.protos import engine_pb2 as pb
from thoughtbeam.schema.options import HEARTBEAT_SECONDS, PROGRESS_SECONDS, FeatureQuery, Query
from thoughtbeam.schema.results import Progress, Result
from thoughtbeam.schema.status import EngineStatus, Status
from thoughtbeam.search.answer_reserve import plan_answer_reserve
from thoughtbeam.search.budget import CounterStore
from thoughtbeam.search.engine_client import EngineSource
from thoughtbeam.search.forced_answers import force_answers
from thoughtbeam.search.inputs import SearchInputs
from thoughtbeam.search.results import ProgressBuilder, build_result, check_result_size
from thoughtbeam.search.search import Search
from thoughtbeam.settings import DEFAULT_CALLER, Settings, select_resume_setup
from thoughtbeam.verifiers.pool import load_verifiers

_PACKAGES = "thoughtbeam", "vllm", "torch", "ray"
_DRAIN_POLL_SECONDS = 0.1
_SECONDS_PER_DAY = 86_400


class Coordinator:
    """Runs all searches. Results are packed: call `Result.unpack` to read their thoughts and token ids.

    It runs background searches only if the settings have a `database_url`. A `caller` is an API key's name.
    """

    def __init__(
        self, model_files: ModelFiles, settings: Settings, spending_store: CounterStore | None = None
    ) -> None:
        self._model_files, self._settings = model_files, settings
        self._tokenizer = ChatTokenizer(model_files.directory, model_files.profile.instruction_role)
        self._methods = load_methods(settings.policies)
        self._tuning = load_tuning(settings.tuning, model_files)
        self._service_options = ServiceOptions(settings, self._methods, self._tuning)
        try:
            self._tokenizer.prompt_encoder.template_arguments.select_arguments(
                settings.default_options.chat_template_kwargs or {}
            )
        except InvalidInput as error:
            raise StartupError(f"default_options: {error}") from None
        self._verifiers = load_verifiers(settings.verifiers, settings.verifier_timeout)
        self._metrics = Metrics(self._methods)
        self.engine_pool = EnginePool(self._handle_engine_ready, self._metrics.lost_engines.inc)
        self.admission: Admission = Admission(self.engine_pool, settings.max_queue)
        self._distiller_slots = DistillerSlotAllocator(self.engine_pool)
        self._jobs = Jobs(self._run_job, spending_store)
        self._embedder: Embedder | None = None
        self._embedder_lock = asyncio.Lock()
        self._engine_waiter_count = 0
        self._search_ids = itertools.count(get_first_key(self.engine_pool.coordinator_id))
        self._setup = {**model_files.compute_digests(), **settings.get_result_affecting_settings()}
        if settings.tuning and self._tuning:
            self._setup["tuning"] = blake2b(
                self._tuning.model_dump_json().encode(), digest_size=6
            ).hexdigest()
        self._versions = {name: package.version for name in _PACKAGES for package in distributions(name=name)}
        self.is_replaced = False
        """Whether a newer coordinator takes the requests, so that this one claims no stored searches."""
        self._is_draining = False
        self._runner = self._start_background_runner()
        self.background = BackgroundSearches(
            self._runner, self._validate_submission, self._metrics.count_outcome
        )

    async def solve(
        self, query: Query, request_id: str | None = None, caller: str = DEFAULT_CALLER
    ) -> Result:
        """Cancelling the call frees the traces. Attempts with one `request_id` share one `budget`."""
        with self._jobs.attach_caller(query, request_id, caller) as job:
            return await asyncio.shield(job.task)

    async def stream(
        self,
        query: Query,
        interval_seconds: float = PROGRESS_SECONDS,
        request_id: str | None = None,
        caller: str = DEFAULT_CALLER,
    ) -> AsyncGenerator[Progress | Result, None]:
        """Yield progress once the query is accepted and every `interval_seconds`, and then the result."""
        with self._jobs.attach_caller(query, request_id, caller) as job:
            outcomes: list[asyncio.Future] = [job.task, job.accepted]
            await asyncio.wait(outcomes, timeout=HEARTBEAT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            async for progress in ProgressBuilder(query.watch).stream_progress(job, interval_seconds):
                yield progress
            yield job.task.result()

    def get_status(self) -> Status:
        engines = self.engine_pool.ready_engines
        return Status(
            model=self._model_files.name,
            revision=self._model_files.revision,
            reasoning_format=get_reasoning_format(engines[0].info).name if engines else None,
            scorer=engines[0].info.scorer if engines else None,
            setup=self._setup,
            versions=self._versions,
            methods=list(self._methods),
            searches=len(self.admission.running),
            queued_searches=self.queued_count,
            database=self._runner.database_status if self._runner else "none",
            draining=self._is_draining,
            engines=[
                EngineStatus(
                    id=engine.id,
                    pid=engine.info.pid,
                    host=engine.info.address.rpartition(":")[0],
                    device=engine.device,
                    attention=engine.info.attention,
                    attention_reason=engine.info.attention_reason or None,
                    speculation=engine.info.speculation or "off",
                    speculation_reason=engine.info.speculation_reason or None,
                    fork_warning=engine.fork_misses.warning,
                    draining=engine.draining,
                    live_traces=engine.live_traces,
                    kv_tokens=engine.info.kv_tokens,
                    free_kv_tokens=engine.free_kv_tokens,
                    free_distillers=self._distiller_slots.count_free_slots(engine),
                )
                for engine in engines
            ],
        )

    def get_metrics(self) -> bytes:
        return self._metrics.render(self.get_status())

    @property
    def queued_count(self) -> int:
        """The searches that wait for admission, or for the first engine."""
        return len(self.admission.waiting) + self._engine_waiter_count

    @property
    def is_busy(self) -> bool:
        return bool(self.admission.running or self.queued_count)

    async def drain(self, timeout_seconds: float) -> bool:
        """Refuse new searches, suspend background ones, and wait up to `timeout_seconds` for the rest.

        Return whether a foreground search had a caller, whose response may still be on its way.
        """
        self._is_draining, had_callers = True, self._jobs.caller_count > 0
        if self._runner:
            await self._runner.suspend_jobs()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                while self._jobs.caller_count:
                    await asyncio.sleep(_DRAIN_POLL_SECONDS)
        return had_callers

    async def close(self) -> None:
        if self._runner:
            await self._runner.close()
        await self.engine_pool.close()
        for verifier in self._verifiers.values():
            verifier.close()

    async def _run_job(self, job: Job) -> Result:
        """Validate, tokenize, resolve, admit, run, and build the result."""
        with self._metrics.record_request(job.query.method, job.caller) as outcome:
            query = self._accept_query(job.query)
            if query.background:
                raise InvalidInput("'background' cannot be set here: submit the search instead")
            async with AsyncExitStack() as resources:
                async with _expire_in_queue(query) as queue_deadline:
                    if not self.engine_pool.engines:
                        self.admission.check_queue_capacity(self.queued_count)
                    engines = await self._wait_for_engines()
                    query, prompt = await self._encode_prompt(query, engines)
                    outcome.method, budget = str(query.method), query.budget
                    if budget and job.ledger:  # A retry gets only what earlier attempts have left.
                        budget = await job.ledger.load_remaining_budget(budget)
                    plan = self._plan_search(query.model_copy(update={"budget": budget}), prompt, engines)
                    search = job.search = await self._create_search(plan, engines, job.caller)
                    on_accepted = partial(job.accepted.set_result, None)
                    update_demand = await self._admit_search(search, on_accepted, resources)
                deadline = queue_deadline or (
                    query.deadline and asyncio.get_running_loop().time() + query.deadline
                )
                with (
                    self._metrics.record_search(search, job.caller, job.seconds),
                    attribute_errors(outcome.method),
                ):
                    await search.run(deadline, update_demand, self._metrics.round_time.observe, job.ledger)
                    await force_answers(search, deadline)
            outcome.result = await build_result(
                search, query, self._model_files, engines[0].scorer, job.seconds
            )
            return outcome.result

    async def _run_background_job(self, job: BackgroundJob, state: StoredState) -> Result | None:
        """Take the steps of `_run_job`, from the stored plan and checkpoints if there are any."""
        engines = await self._wait_for_engines()
        if (plan := state.plan) is None:
            query, prompt = await self._encode_prompt(self._apply_defaults(state.query), engines)
            plan = self._plan_search(query, prompt, engines)
        elif len(plan.prompt) + plan.settings.max_tokens > min(engine.context_length for engine in engines):
            raise ContextLengthExceeded(
                "the search cannot resume, since the engines now have a shorter context"
            )
        query, job.method, caller = plan.query, str(plan.query.method), job.lease.caller
        spent_tokens = await job.ledger.load_spent_tokens(query.budget) if query.budget else 0
        search = await self._create_search(plan, engines, caller, spent_tokens)
        async with AsyncExitStack() as resources:
            update_demand = await self._admit_search(search, None, resources)
            await resources.enter_async_context(job.checkpoint_search(search, plan, state.checkpoints))
            update_demand()
            now = asyncio.get_running_loop().time()
            deadline = query.deadline and now + query.deadline - search.earlier_run_seconds
            with self._metrics.record_search(search, caller, job.seconds), attribute_errors(job.method):
                await search.run(deadline, update_demand, self._metrics.round_time.observe, job.ledger)
                await force_answers(search, deadline)
        if search.is_suspended:
            return None
        return await build_result(search, query, self._model_files, engines[0].scorer, job.seconds)

    async def _validate_submission(self, query: Query) -> None:
        """While no engine is ready, the checks that need one are left until the search runs."""
        query = self._accept_query(query)
        if isinstance(query, FeatureQuery):
            raise InvalidInput("a background search cannot return hidden states")
        if engines := [engine.info for engine in self.engine_pool.engines]:
            self._plan_search(*await self._encode_prompt(query, engines), engines)

    def _accept_query(self, query: Query) -> Query:
        if self._is_draining:
            raise Unavailable("the service is stopping")
        return self._apply_defaults(query)

    def _apply_defaults(self, query: Query) -> Query:
        return self._tokenizer.prompt_encoder.resolve_options(self._service_options.apply_defaults(query))

    async def _encode_prompt(self, query: Query, engines: list[pb.EngineInfo]) -> tuple[Query, list[int]]:
        """Return `query` with its method selected, and its prompt."""
        context_length = min(engine.context_length for engine in engines)
        prompt = await self._tokenizer.prompt_encoder.encode_in_thread(query, context_length)
        return self._service_options.select_method(query, engines[0])[1], prompt

    def _start_background_runner(self) -> BackgroundRunner | None:
        if (url := self._settings.database_url) is None:
            return None
        store = SearchStore(
            Database(url.get_secret_value()),
            self._model_files.name,
            select_resume_setup(self._setup),
            self._settings.retention_days * _SECONDS_PER_DAY,
        )
        return BackgroundRunner(
            store,
            self._run_background_job,
            lambda: bool(self.engine_pool.engines) and not self.is_replaced,
            self._metrics.count_outcome,
        )

    def _handle_engine_ready(self) -> None:
        self.admission.admit_waiting()
        if self._runner:
            self._runner.request_claim()

    async def _wait_for_engines(self) -> list[pb.EngineInfo]:
        self._engine_waiter_count += 1
        try:
            return [engine.info for engine in await self.engine_pool.wait_for_engines()]
        finally:
            self._engine_waiter_count -= 1

    def _read_prompt(self, prompt: list[int], engines: list[pb.EngineInfo]) -> tuple[TraceReader, Defaults]:
        reader = TraceReader(self._tokenizer, get_reasoning_format(engines[0]), prompt)
        expects_thinking = reader.expects_thinking(self._settings.reasoning_format)
        return reader, Defaults(self._model_files.profile, expects_thinking, self._settings, self._tuning)

    def _plan_search(self, query: Query, prompt: list[int], engines: list[pb.EngineInfo]) -> SearchPlan:
        _, defaults = self._read_prompt(prompt, engines)
        settings = defaults.resolve_settings(self._methods[str(query.method)], query, len(prompt), engines)
        check_result_size(query, settings)
        return SearchPlan.model_construct(query=query, settings=settings, prompt=prompt)

    async def _create_search(
        self, plan: SearchPlan, engines: list[pb.EngineInfo], caller: str, spent_tokens: int = 0
    ) -> Search:
        query, prompt = plan.query, plan.prompt
        reader, defaults = self._read_prompt(prompt, engines)
        policy = self._methods[str(query.method)](plan.settings)
        footprint = defaults.estimate_footprint(policy, len(prompt), engines)
        engine_source: EngineSource = self.engine_pool
        if policy.settings.explore:
            demand = footprint.compute_demand(policy.width)
            name = (caller, policy.settings.distiller) if policy.settings.distiller else None
            engine_source = DistillerLease(self._distiller_slots, name, demand)
        features = pb.FEATURES_NONE
        if isinstance(query, FeatureQuery):
            features = pb.FEATURES_TOKENS if query.every_token else pb.FEATURES_BOUNDARIES
        tuning = select_tuning(self._tuning, policy.settings)
        inputs = SearchInputs(
            id=next(self._search_ids),
            prompt=prompt,
            choices=await asyncio.to_thread(find_choices, query.get_question_text()),
            footprint=footprint,
            features=features,
            reports_confidences=query.detail or "confidences" in policy.signals,
            tokenizer=self._tokenizer,
            reader=reader,
            embedder=await self._load_embedder() if "embeddings" in policy.signals else None,
            cache_salt="" if caller == DEFAULT_CALLER else caller,
            spent_tokens=spent_tokens,
            calibration=tuning.calibration if tuning else {},
            answer_reserve=plan_answer_reserve(query, policy.settings, reader, defaults.expects_thinking),
            verifier=self._verifiers[query.verifier] if query.verifier else None,
            row={"question": query.get_question_text(), **(query.row or {})},
        )
        return Search(policy, inputs, engine_source)

    async def _load_embedder(self) -> Embedder:
        async with self._embedder_lock:
            self._embedder = self._embedder or await asyncio.to_thread(Embedder, self._settings.embedder)
        return self._embedder

    async def _admit_search(
        self, search: Search, on_accepted: Callable[[], None] | None, resources: AsyncExitStack
    ) -> Callable[[], None]:
        """Wait for capacity, which `resources` then holds. Return the function that updates the demand."""
        update_demand = await resources.enter_async_context(
            self.admission.admit(search.compute_demand, on_accepted)
        )
        # Distiller slots are acquired after admission, so that each holder is running and will release them.
        if isinstance(search.engine_source, DistillerLease):
            resources.callback(search.engine_source.release_slots)
        await search.engine_source.wait_for_engines()
        return update_demand


@asynccontextmanager
async def _expire_in_queue(query: Query) -> AsyncIterator[float | None]:
    """Raise `Expired` if the block outlasts the deadline. Yield that time, if it counts from arrival."""
    try:
        async with asyncio.timeout(None if query.deadline_from_start else query.deadline) as timeout:
            yield timeout.when()
    except TimeoutError:
        if not timeout.expired():  # A policy's constructor raised it.
            raise
        raise Expired("the deadline passed before the search could start") from None
