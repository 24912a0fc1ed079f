// Locates a type error in SQL. Its message names only an operator or function and the operand types, so each expression
// with that operator is scored by how well its columns and literals match those types.

import { describeTable } from "./api.js";
import { getSpan, normalizeIdentifier } from "./sql-tokenizer.js";

const MAX_DESCRIBED_TABLES = 8;
const TYPE_CATEGORIES = {
  text: /char|text|string/i,
  timestamp: /timestamp/i,
  number: /int(?!erval)|double|real|float|decimal/i,
};
const OPERATOR_ALIASES = { "~~": "like", "!~~": "like", "~~*": "ilike", "!~~*": "ilike" };
const EQUALITY_OPERATORS = ["=", "<>", "!=", "in"];
const COMPARISON_OPERATORS = [...EQUALITY_OPERATORS, "<", "<=", ">", ">="];
const INFIX_OPERATORS = [...COMPARISON_OPERATORS, "+", "-", "*", "/", "%", "||", "like", "ilike", "between"];

const getTypeCategory = (type) =>
  Object.keys(TYPE_CATEGORIES).find((category) => TYPE_CATEGORIES[category].test(type)) ?? type.toLowerCase();

/** Return the candidate `operators`, the operand `types` and, for a cast, the `column`; null for other errors. */
function parseTypeError(message) {
  const call = /^No function matches .*? '(.+?)\((.*)\)'\./.exec(message);
  if (call) {
    return { operators: [OPERATOR_ALIASES[call[1]] ?? call[1].toLowerCase()], types: call[2].split(/, (?!\d)/) };
  }
  const mismatch = /^Cannot (?:compare|mix) values of type (.+?) and (?:type )?(.+?) (?:in (\w+)|- )/.exec(message);
  if (mismatch) {
    return { operators: mismatch[3] ? [mismatch[3].toLowerCase()] : COMPARISON_OPERATORS, types: mismatch.slice(1, 3) };
  }
  const cast = /^Could not convert string .* to (\w+) when casting from source column (.+)$/.exec(message);
  if (!cast) return null;
  return { operators: [...EQUALITY_OPERATORS, "cast"], types: ["text", cast[1]], column: normalizeIdentifier(cast[2]) };
}

/** Return a map from column name to type category, for the tables in the FROM and JOIN clauses. */
async function fetchColumnTypes(tokens, signal) {
  const tableNames = tokens
    .filter((_token, index) => /^(from|join)$/i.test(tokens[index - 1]?.text))
    .map((token) => normalizeIdentifier(token.text));
  const pendingTables = [...new Set(tableNames)]
    .slice(0, MAX_DESCRIBED_TABLES)
    .map((name) => describeTable(name, signal).catch(() => null));
  const columns = (await Promise.all(pendingTables)).flatMap((table) => table?.columns ?? []);
  const declaredTypes = columns.map((column) => [column.name.toLowerCase(), getTypeCategory(column.type)]);
  return new Map([["rgmatimestamp", "timestamp"], ["rgmainserttime", "timestamp"], ...declaredTypes]);
}

/** Return the tokens from the `opening` delimiter at `firstIndex` to the matching `closing` one, inclusive. */
function sliceBalanced(tokens, firstIndex, opening, closing) {
  let depth = 0;
  const lastIndex = tokens.findIndex(({ text }, index) => {
    if (index >= firstIndex) depth += (normalizeIdentifier(text) === opening) - (normalizeIdentifier(text) === closing);
    return index > firstIndex && depth === 0;
  });
  return tokens.slice(firstIndex, lastIndex < 0 ? undefined : lastIndex + 1);
}

/** Return the tokens of the expression whose operator is at `index`. Compound infix operands are left out. */
function sliceExpression(tokens, index, getType) {
  const operator = normalizeIdentifier(tokens[index].text);
  if (operator === "case") return sliceBalanced(tokens, index, "case", "end");
  const argumentTokens = tokens[index + 1]?.text === "(" ? sliceBalanced(tokens, index + 1, "(", ")") : [];
  if (!INFIX_OPERATORS.includes(operator)) return argumentTokens.length ? [tokens[index], ...argumentTokens] : [];
  let [firstIndex, lastIndex] = [index - (normalizeIdentifier(tokens[index - 1]?.text ?? "") === "not"), index];
  if (getType(tokens[firstIndex - 1])) firstIndex -= tokens[firstIndex - 2]?.text === "." ? 3 : 1;
  if (operator === "in") lastIndex += argumentTokens.length;
  else if (tokens[index + 2]?.text === ".") lastIndex += 3;
  else if (getType(tokens[index + 1]) && tokens[index + 2]?.text !== "(") lastIndex += 1;
  return tokens.slice(Math.max(firstIndex, 0), lastIndex + 1);
}

/** Return how many of `types` occur in `expression`, or -1 if an operand of another type excludes it. */
function scoreExpression(expression, types, getType) {
  const operandTypes = expression.map(getType).filter(Boolean);
  const unmatched = [...operandTypes];
  const matched = types.filter((type) => unmatched.includes(type) && unmatched.splice(unmatched.indexOf(type), 1));
  const isSimple = operandTypes.length <= types.length && expression.filter(({ text }) => text === "(").length <= 1;
  return isSimple && unmatched.length ? -1 : matched.length;
}

/** Return the `[start, end]` offsets of the expression that `message` refers to, or null if that is ambiguous. */
export async function locateTypeError(tokens, message, signal) {
  const { operators, types, column } = parseTypeError(message) ?? {};
  if (!operators) return null;
  const columnTypes = await fetchColumnTypes(tokens, signal);
  const getType = ({ text } = { text: "" }) =>
    /^\d/.test(text) ? "number" : text[0] === "'" ? "text" : columnTypes.get(normalizeIdentifier(text));
  const isOperator = (token) => operators.includes(normalizeIdentifier(token.text));
  const isColumn = (token) => normalizeIdentifier(token.text) === column;
  const candidates = tokens
    .map((token, index) => (isOperator(token) ? sliceExpression(tokens, index, getType) : []))
    .filter((expression) => expression.length && (!column || expression.some(isColumn)))
    .map((expression) => ({ expression, score: scoreExpression(expression, types.map(getTypeCategory), getType) }))
    .sort((a, b) => b.score - a.score);
  const [best, secondBest] = candidates;
  const isConclusive = best && (!secondBest || best.score > secondBest.score || best.score === types.length);
  return isConclusive && best.score >= 0 ? getSpan(best.expression) : null;
}
