// Draws traces as lanes along a token axis. Only the visible rows are drawn, so thousands of traces scroll smoothly.

const AXIS_HEIGHT = 24, LEFT_MARGIN = 76, RIGHT_MARGIN = 84;
const MIN_ROW_HEIGHT = matchMedia("(pointer: coarse)").matches ? 20 : 11, MAX_ROW_HEIGHT = 28;
const MIN_TICK_SPACING = 60;
const SCORE_COLOURS = [[94, 60, 153], [140, 140, 200], [190, 200, 190], [250, 180, 70], [225, 110, 10]];
const ENGINE_COLOURS = ["#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#d55e00", "#555555"];
const STATUS_MARKERS = {
  pruned: ["✕", "#c0392b"],
  evicted: ["○", "#555555"],
  truncated: ["▸", "#555555"],
  stopped: ["stopped", "#767676"],
};

function getEngineColour(engineIndex) {
  return ENGINE_COLOURS[engineIndex % ENGINE_COLOURS.length];
}

function getScoreColour(score, [low = 0, high = 1]) {
  if (score === null) return "#d8d8d8";
  const position = Math.min(0.999, Math.max(0, (score - low) / (high - low || 1))) * (SCORE_COLOURS.length - 1);
  const [from, to] = SCORE_COLOURS.slice(Math.floor(position));
  return `rgb(${from.map((channel, index) => Math.round(channel + (to[index] - channel) * (position % 1)))})`;
}

/** Returns the [text, colour] that follows the lane of `trace`. */
function getEndMarker(state, trace) {
  if (trace.status !== "completed") return STATUS_MARKERS[trace.status] ?? ["", "#333333"];
  if (trace.answer === null) return ["no answer", "#767676"];
  if (state.isFiltered(trace)) return ["◇ filtered", "#767676"];
  const characters = Array.from(trace.answer.slice(0, 20));
  const answer = characters.length > 9 ? `${characters.slice(0, 8).join("")}…` : trace.answer;
  return [`● ${answer}`, state.leaderVoterIds.has(trace.id) ? "#0a7d45" : "#333333"];
}

/** Returns `traces` depth first, the latest child first, which minimises crossings of the fork lines. */
function sortDepthFirst(traces) {
  const children = traces.map(() => []), stack = [], sorted = [];
  for (const trace of traces) (trace.parent === null ? stack : children[trace.parent]).push(trace);
  stack.reverse();
  while (stack.length) {
    sorted.push(stack.pop());
    stack.push(...children[sorted.at(-1).id]);
  }
  return sorted;
}

class LaneChart {
  constructor(container, onSelect) {
    Object.assign(this, { container, canvas: container.firstElementChild, rows: [], rowIndexes: [], selectedId: null });
    new ResizeObserver(() => this.draw()).observe(container);
    container.addEventListener("scroll", () => this.draw());
    this.canvas.addEventListener("click", (event) => {
      const trace = this.rows[Math.floor((event.offsetY - AXIS_HEIGHT + container.scrollTop) / this.rowHeight)];
      if (trace && event.offsetY > AXIS_HEIGHT) onSelect(trace.id);
    });
    container.addEventListener("keydown", (event) => {
      const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      const trace = step && this.rows[(this.rowIndexes[this.selectedId] ?? -step) + step];
      if (step) event.preventDefault();
      if (trace) onSelect(trace.id);
    });
  }

  get rowHeight() {
    const fittedHeight = Math.floor((this.container.clientHeight - AXIS_HEIGHT) / (this.rows.length || 1));
    return Math.max(MIN_ROW_HEIGHT, Math.min(MAX_ROW_HEIGHT, fittedHeight));
  }

  showSearch(state, scoreRange) {
    Object.assign(this, { state, scoreRange, promptLength: state.event.usage.prompt_tokens, rowIndexes: [] });
    this.rows = sortDepthFirst(state.traces);
    this.rows.forEach((trace, index) => (this.rowIndexes[trace.id] = index));
    this.maxLength = this.rows.reduce((max, trace) => Math.max(max, trace.fork_at + trace.tokens - this.promptLength), 16);
    this.draw();
  }

  /** Highlights the lane of the trace `id`, which may be null, and scrolls it into view. */
  selectTrace(id) {
    const { container, rowHeight } = this;
    this.selectedId = id;
    if (id !== null) {
      const maxScrollTop = this.rowIndexes[id] * rowHeight;
      const minScrollTop = maxScrollTop + rowHeight + AXIS_HEIGHT - container.clientHeight;
      container.scrollTop = Math.max(minScrollTop, Math.min(maxScrollTop, container.scrollTop));
    }
    this.draw();
  }

  draw() {
    const { container, canvas, rowHeight } = this, width = container.clientWidth, height = container.clientHeight;
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
    container.lastElementChild.style.height = `${Math.max(0, AXIS_HEIGHT + this.rows.length * rowHeight - height)}px`;
    if (!this.rows.length) return;
    const context = canvas.getContext("2d"), { scrollTop } = container;
    context.scale(devicePixelRatio, devicePixelRatio);
    context.textBaseline = "middle";
    context.font = `${Math.min(12, rowHeight)}px system-ui, sans-serif`;
    const plotWidth = width - LEFT_MARGIN - RIGHT_MARGIN;
    const getX = (position) => LEFT_MARGIN + ((position - this.promptLength) / this.maxLength) * plotWidth;
    const getY = (id) => AXIS_HEIGHT + (this.rowIndexes[id] + 0.5) * rowHeight - scrollTop;

    for (const trace of this.rows.slice(Math.floor(scrollTop / rowHeight), Math.ceil((scrollTop + height) / rowHeight))) {
      this.drawLane(context, trace, getX, getY(trace.id), width);
    }
    context.fillStyle = "#333333";
    for (const child of this.rows) {
      const parentY = child.parent === null ? Infinity : getY(child.parent), childY = getY(child.id);
      if (parentY < height && childY > 0) context.fillRect(getX(child.fork_at) - 1, parentY, 1, childY - parentY);
    }
    this.drawAxis(context, getX, width, plotWidth);
  }

  drawLane(context, trace, getX, centreY, width) {
    const { rowHeight, state } = this, engineIndex = state.engineIds.indexOf(trace.engine);
    const drawBar = (left, right, colour, height = Math.round(rowHeight * 0.6)) => {
      context.fillStyle = colour;
      context.fillRect(left, centreY - height / 2, right - left, height);
    };
    const drawText = (left, text, colour) => {
      context.fillStyle = colour;
      context.fillText(text, left, centreY + 1);
    };
    if (trace.id === this.selectedId) drawBar(0, width, "#e6f0fa", rowHeight);
    drawText(6, trace.id, "#555555");
    if (engineIndex >= 0) drawText(42, `E${engineIndex + 1}`, getEngineColour(engineIndex));

    context.globalAlpha = trace.status === "evicted" ? 0.3 : 1;
    let position = trace.fork_at, left = Math.round(getX(position));
    for (const [tokenCount, score] of trace.spans) {
      const right = Math.round(getX((position += tokenCount)));
      if (right === left) continue;
      drawBar(left, right, getScoreColour(score, this.scoreRange));
      left = right;
    }
    context.globalAlpha = 1;
    drawText(getX(trace.fork_at + trace.tokens) + 4, ...getEndMarker(state, trace));
  }

  drawAxis(context, getX, width, plotWidth) {
    const minStep = Math.max(1, (MIN_TICK_SPACING / Math.max(1, plotWidth)) * this.maxLength);
    const unit = 10 ** Math.floor(Math.log10(minStep));
    const step = unit * [1, 2, 5, 10].find((factor) => unit * factor >= minStep);
    context.fillStyle = "#f6f6f6";
    context.fillRect(0, 0, width, AXIS_HEIGHT);
    context.fillStyle = "#555555";
    context.font = "12px system-ui, sans-serif";
    context.fillText("tokens", 6, AXIS_HEIGHT / 2);
    context.textAlign = "center";
    for (let tokenCount = 0; tokenCount <= this.maxLength; tokenCount += step) {
      const x = getX(this.promptLength + tokenCount);
      context.fillText(formatNumber(tokenCount), x, AXIS_HEIGHT / 2 - 1);
      context.fillRect(x, AXIS_HEIGHT - 4, 1, 4);
    }
  }
}
