// Renders a SearchState: its question, counts, vote, lanes and selected trace.

const MAX_LISTED_ENGINES = 8;

class SearchView {
  constructor() {
    this.state = null;
    this.chart = new LaneChart(getElement("lanes"), (id) => this.selectTrace(id));
    document.querySelector("#legend i").style.background =
      `linear-gradient(to right, ${SCORE_COLOURS.map((colour) => `rgb(${colour})`)})`;
  }

  showSearch(state) {
    // Trace ids are only meaningful within one run.
    const selectedId = state === this.state && state.traces[this.chart.selectedId] ? this.chart.selectedId : null;
    if (state !== this.state) this.thoughtsKey = null;
    this.state = state;
    this.scoreRange = state.computeScoreRange();
    document.querySelector("main").hidden = false;
    setText("asked", state.question);
    if (state.hasResult) setText("model", state.event.model);
    this.showCounts();
    this.showLegend();
    this.showVotes();
    this.chart.showSearch(state, this.scoreRange);
    if (selectedId === null) this.selectTrace(state.hasEnded ? state.getBestTraceId() : null);
    else this.showTrace(selectedId);
  }

  showCounts() {
    const { state } = this, { event } = state;
    const counts = [
      formatCount(state.traces.length, "trace"),
      ...["round", "prune", "fork", "eviction"].filter((noun) => event[`${noun}s`]).map((noun) => formatCount(event[`${noun}s`], noun)),
      formatCount(event.usage.generated_tokens, "token"),
      `${event.seconds.toFixed(1)} s`,
    ].join(", ");
    const caveat = event.usage.complete ? "" : " Part of the service restarted, so the token count is incomplete.";
    if (state.hasResult) setText("counts", `${event.method}: ${counts}. It ended because ${state.describeEnd()}.${caveat}`);
    else if (state.hasEnded) setText("counts", `Stopped because ${state.describeEnd()}: ${counts}.`);
    else setText("counts", `${event.running} running of ${counts}`);
  }

  showLegend() {
    const [low, high] = this.scoreRange.map((score) => score?.toPrecision(2) ?? "");
    setText("min-score", low);
    setText("max-score", high);
    getElement("engines").replaceChildren(...this.state.engineIds.slice(0, MAX_LISTED_ENGINES).map((id, index) => {
      const label = createElement("span", {}, `E${index + 1}: engine ${id}`);
      label.style.color = getEngineColour(index);
      return label;
    }));
  }

  showVotes() {
    const { state } = this, { votes, answer, confidence } = state.event;
    const totalWeight = votes.reduce((sum, vote) => sum + vote.weight, 0);
    let heading = state.hasEnded ? "Unfinished vote" : "Vote";
    if (state.hasResult) heading = answer === null ? "No answer" : `${state.event.forced ? "Forced answer" : "Answer"}: ${answer}`;
    const note = confidence === null ? "" : createElement("small", {}, ` confidence ${Math.round(100 * confidence)}%`);
    getElement("answer").replaceChildren(heading, note);
    getElement("votes").replaceChildren(...votes.map((vote) => createElement("li", {},
      createElement("span", {}, vote.answer),
      createElement("meter", { value: vote.weight / totalWeight || 0 }),
      createElement("small", {}, formatCount(vote.count, "trace")),
    )));
  }

  selectTrace(id) {
    this.chart.selectTrace(id);
    this.showTrace(id);
    getElement("trace").scrollTop = 0;
  }

  showTrace(id) {
    const { state } = this, trace = state.traces[id];
    setText("trace-title", trace ? `Trace ${id}` : "");
    setText("trace-status", trace ? describeTrace(state, trace) : "Select a lane to read its trace.");
    // Rebuilding unchanged thoughts on every event would reset the text selection and the scroll position.
    const availability = trace ? getLineage(state, trace).map(({ owner }) => Boolean(owner.thoughts)) : [];
    const thoughtsKey = [id, state.hasEnded, availability].join();
    if (thoughtsKey === this.thoughtsKey) return;
    this.thoughtsKey = thoughtsKey;
    const fragment = document.createDocumentFragment();
    for (const item of trace ? createThoughtItems(state, trace, this.scoreRange) : []) fragment.append(item);
    getElement("thoughts").replaceChildren(fragment);
  }
}
