// The card that the overview shows while no table is visible to the principal.

import { createCard, createDiv, createElement, createMutedText } from "./dom.js";

const CREATE_COMMANDS = [
  'rgma sql "CREATE TABLE cpuLoad (host TEXT PRIMARY KEY, load1 DOUBLE)"',
  `rgma sql "INSERT INTO cpuLoad VALUES ('wn1', 0.3), ('wn2', 4.1)"`,
];
const createParagraph = (text) => createElement("p", {}, text);
const createCommandBlock = (lines) => createElement("pre", { className: "commands" }, lines.join("\n"));

function createTableInstructions() {
  const url = new URL(".", location).href.replace(/\/$/, "");
  return [
    createParagraph("There is no table yet. Create one and publish to it, and it appears here:"),
    createCommandBlock(CREATE_COMMANDS),
    createMutedText(
      `Unless you started this servlet yourself, first set RGMA_URL to ${url} and RGMA_TOKEN to your token.`,
    ),
    createMutedText(
      "“rgma insert --help” shows how to load a file. “rgma sql --standard-tables” creates the standard tables.",
    ),
  ];
}

function createGrantInstructions(name) {
  return [
    createParagraph("No table has been granted to you. Ask a table's owner to run this statement:"),
    createCommandBlock([`GRANT SELECT ON table_name TO '${name.replaceAll("'", "''")}'`]),
  ];
}

export function createGettingStartedCard({ name, roles }) {
  const canCreate = roles.includes("admin") || roles.includes("creator");
  const instructions = canCreate ? createTableInstructions() : createGrantInstructions(name);
  return createCard("Get started", createDiv("stack", instructions));
}
