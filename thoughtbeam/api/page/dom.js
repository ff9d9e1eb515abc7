// DOM and formatting helpers. Text from a user or a model enters the page only as text nodes, never as HTML.
"use strict";

const getElement = (id) => document.getElementById(id);
const formatNumber = (number) => number.toLocaleString("en");
const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatScore = (score) => (score === null ? "not scored" : `score ${score.toPrecision(3)}`);

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Sets an element's text only if it differs, which preserves the text selection and avoids repeated announcements. */
function setText(id, text) {
  if (getElement(id).textContent !== text) getElement(id).textContent = text;
}
