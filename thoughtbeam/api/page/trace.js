// Describes one trace: how it ended, and its thoughts.

const MAX_LISTED_SCORES = 4;

function describeTrace(state, trace) {
  const forkPosition = trace.fork_at - state.event.usage.prompt_tokens;
  const origin = trace.parent === null ? "" : `Forked from trace ${trace.parent} at token ${formatNumber(forkPosition)}. `;
  const size = `${formatCount(trace.tokens, "token")} of its own on engine ${trace.engine ?? "none"}`;
  return `${origin}${size}; ${formatScore(trace.score)}. ${describeStatus(state, trace)}`;
}

function describeStatus(state, trace) {
  switch (trace.status) {
    case "completed":
      if (trace.passed === false) return `It failed the verifier${trace.verifier_error ? ` (${trace.verifier_error})` : ""}, so it did not vote.`;
      if (trace.forced_tokens && trace.answer !== null) return `No trace completed in time, so it was forced to answer: ${trace.answer}.`;
      if (trace.answer === null) return "It completed with no answer, so it did not vote.";
      if (!state.isFiltered(trace)) return `It completed, and answered ${trace.answer}.`;
      return `It completed and answered ${trace.answer}, but it was filtered from the vote`
        + (state.hasResult ? "." : " so far, or its answer has not been counted yet.");
    case "truncated":
      return "It reached the token limit, so it did not vote.";
    case "pruned": {
      const decision = state.event.decisions?.find(({ pruned }) => pruned.includes(trace.id));
      if (!decision) return "It was pruned.";
      const rank = decision.ranked.indexOf(trace.id) + 1;
      return `It was pruned in round ${decision.round}, when it ranked ${rank} of ${decision.ranked.length}.`;
    }
    case "evicted":
      return "It had the lowest score when KV memory ran out, and was evicted. In Gambit it remains as a ghost.";
    case "stopped":
      return `It was stopped when the search ended${state.hasEnded ? `, because ${state.describeEnd()}` : ""}.`;
    default:
      return "It is running.";
  }
}

/** Returns `trace` and its ancestors, the root first, each with the position up to which `trace` shares its tokens. */
function getLineage(state, trace) {
  const lineage = [];
  for (let owner = trace, end = Infinity; owner; end = Math.min(end, owner.fork_at), owner = state.traces[owner.parent]) {
    if (end > owner.fork_at) lineage.push({ owner, end });
  }
  return lineage.reverse();
}

/**
 * Groups the thoughts of `lineage` into paragraphs that end at a blank line, so that a thought cut by the stride
 * continues in the next. An ancestor whose thoughts have not arrived gives an entry with `missingTokenCount`.
 */
function groupParagraphs(lineage) {
  const paragraphs = [];
  let thoughts = null, tail = "";
  for (const { owner, end } of lineage) {
    if (!owner.thoughts) {
      paragraphs.push({ owner, missingTokenCount: end - owner.fork_at });
      thoughts = null;
      continue;
    }
    let position = owner.fork_at;
    for (const thought of owner.thoughts) {
      if ((position += thought.tokens) > end) break;
      if (!thoughts) paragraphs.push({ thoughts: (thoughts = []) });
      thoughts.push({ ...thought, owner });
      tail = (tail + thought.text).slice(-2);
      if (tail === "\n\n") thoughts = null;
    }
  }
  return paragraphs;
}

/** Returns a paragraph's caption: its scores, and the ancestors that wrote any of it. */
function formatCaption(thoughts, trace) {
  const scores = thoughts.filter(({ score }) => score !== null).map(({ score }) => score.toPrecision(3));
  const listed = scores.length > MAX_LISTED_SCORES ? [scores[0], "…", scores.at(-1)] : scores;
  const caption = scores.length ? `score ${listed.join(" → ")}` : formatScore(null);
  const ownerIds = new Set(thoughts.map(({ owner }) => owner.id));
  const extent = ownerIds.delete(trace.id) ? "partly " : "";
  return ownerIds.size ? `${caption}, ${extent}from trace ${[...ownerIds].join(", ")}` : caption;
}

function createParagraph(thoughts, trace, scoreRange) {
  const text = createElement("p", { className: thoughts.length > 1 ? "split" : "" });
  for (const thought of thoughts) {
    const isLast = thought === thoughts.at(-1);
    const properties = { className: thought.owner === trace ? "" : "inherited", title: formatScore(thought.score) };
    const span = createElement("span", properties, isLast ? thought.text.trimEnd() : thought.text);
    span.style.textDecorationColor = getScoreColour(thought.score, scoreRange);
    text.append(span);
  }
  const item = createElement("li", {}, createElement("small", {}, formatCaption(thoughts, trace)), text);
  item.style.borderColor = getScoreColour(thoughts.findLast(({ score }) => score !== null)?.score ?? null, scoreRange);
  return item;
}

function createNote(note, text = "") {
  return createElement("li", {}, createElement("small", {}, note), createElement("p", {}, text));
}

/** Returns the list items that show the thoughts of `trace`, inherited ones included. */
function createThoughtItems(state, trace, scoreRange) {
  if (!trace.thoughts && state.hasResult) {
    const text = trace.text ?? (trace.id === state.event.text_trace ? state.event.text : "");
    return [createNote("To see every trace's thoughts, search with --detail.", text)];
  }
  const explainAbsence = (subject) =>
    state.hasEnded ? `were not received, because ${subject} was still running` : `appear when ${subject} ends`;
  if (!trace.thoughts) return [createNote(`Its thoughts ${explainAbsence("it")}.`)];
  return groupParagraphs(getLineage(state, trace)).map(({ thoughts, owner, missingTokenCount }) => thoughts
    ? createParagraph(thoughts, trace, scoreRange)
    : createNote(`${formatCount(missingTokenCount, "token")} from trace ${owner.id} ${explainAbsence("that trace")}.`));
}
