// The state of one run of a search, accumulated from its progress events and its result.

const STOP_REASONS = new Map(Object.entries({
  all_completed: "enough traces had completed",
  consensus: "the vote reached consensus",
  enough_passed: "enough traces passed the verifier",
  no_consensus: "more traces would not reach consensus",
  no_answers: "the traces gave no short answer",
  deadline: "its deadline passed",
  budget: "its token budget was exhausted",
  none_running: "no trace was running",
}));
const SCORE_SAMPLES_PER_TRACE = 32;

class SearchState {
  constructor(question) {
    this.question = question;
    /** Indexed by id. Each trace also has `spans`, a list of [token count, score]. */
    this.traces = [];
    this.engineIds = [];
    this.voterIds = new Set();
    this.leaderVoterIds = new Set();
    /** The latest progress event, or the result. */
    this.event = null;
    /** A clause that says why the stream ended without a result, or null. */
    this.interruption = null;
  }

  get hasResult() {
    return this.event?.event === "result";
  }

  get hasEnded() {
    return this.hasResult || this.interruption !== null;
  }

  /** Returns a clause that says why the search ended, or null while it runs. */
  describeEnd() {
    if (!this.hasResult) return this.interruption;
    return STOP_REASONS.get(this.event.stop_reason) ?? `of ${this.event.stop_reason}`;
  }

  /**
   * Returns whether `event` belongs to a new run, which reuses trace ids. Within one run the counters never
   * decrease, and a trace's end is reported once. An event lists either all running traces or, if the service
   * reduced it for a slow reader, none.
   */
  isRestart(event) {
    if (event.event === "result" || !this.traces.length) return false;
    const lanes = event.lanes ?? [], listedIds = new Set(lanes.map((lane) => lane.id));
    const listsRunning = lanes.some((lane) => lane.status === null);
    return event.queued
      || event.seconds < this.event.seconds
      || event.usage.generated_tokens < this.event.usage.generated_tokens
      || this.traces.some(({ id, status }) => (status === null ? listsRunning && !listedIds.has(id) : listedIds.has(id)));
  }

  applyEvent(event) {
    this.event = event;
    // A result lists every trace, and may come from a new run that sent no progress.
    if (this.hasResult) Object.assign(this, { traces: [], engineIds: [] });
    for (const trace of event.traces ?? event.lanes ?? []) this.updateTrace(trace);
    this.voterIds = new Set(event.votes.flatMap((vote) => vote.traces));
    this.leaderVoterIds = new Set(event.votes[0]?.traces);
  }

  /** Until a trace's thoughts arrive, each event adds one span with the trace's score at that time. */
  updateTrace(trace) {
    // A reduced event can skip traces that are still running, this one's parent included. Placeholders keep ids dense.
    const unknown = { parent: null, engine: null, status: null, score: null, answer: null, tokens: 0 };
    for (let id = this.traces.length; id < trace.id; id++) {
      this.traces.push({ ...unknown, id, fork_at: this.event.usage.prompt_tokens, spans: [] });
    }
    const previous = this.traces[trace.id] ?? { tokens: 0, spans: [] };
    const spans = trace.thoughts?.map((thought) => [thought.tokens, thought.score]) ?? previous.spans;
    if (!trace.thoughts && trace.tokens > previous.tokens) spans.push([trace.tokens - previous.tokens, trace.score]);
    this.traces[trace.id] = { ...trace, spans };
    if (trace.engine !== null && !this.engineIds.includes(trace.engine)) this.engineIds.push(trace.engine);
  }

  /** Marks the running traces as stopped. `reason` is a clause that follows "because". */
  interrupt(reason) {
    if (this.hasEnded) return;
    this.interruption = reason;
    for (const trace of this.traces) trace.status ??= "stopped";
  }

  /** Returns whether `trace` gave an answer that the method excluded from the vote. */
  isFiltered(trace) {
    return trace.status === "completed" && trace.answer !== null && !this.voterIds.has(trace.id);
  }

  /** Returns the id of the most useful trace to read once the search has ended, or null if none has text. */
  getBestTraceId() {
    if (this.hasResult) return this.event.text_trace;
    const candidates = [...this.voterIds].map((id) => this.traces[id]).concat(this.traces);
    return candidates.find((trace) => trace?.thoughts?.length)?.id ?? null;
  }

  /** Returns the 3rd and 97th percentiles of the scores, from a sample whose size is independent of trace length. */
  computeScoreRange() {
    const scores = [];
    for (const { spans } of this.traces) {
      const step = Math.ceil(spans.length / SCORE_SAMPLES_PER_TRACE);
      for (let index = 0; index < spans.length; index += step) if (spans[index][1] !== null) scores.push(spans[index][1]);
    }
    const sorted = Float64Array.from(scores).sort();
    return [0.03, 0.97].map((quantile) => sorted[Math.floor(quantile * sorted.length)]);
  }
}
