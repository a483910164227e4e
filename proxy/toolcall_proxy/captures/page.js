// Filters the cases and shows them a page at a time. The report is complete without this script.
const PAGE = 50;
const form = document.getElementById("filters");
const more = document.getElementById("more");
const cases = [...document.querySelectorAll(".case")];
const texts = new Map();
let limit = PAGE;

function textOf(element) {
  if (!texts.has(element)) texts.set(element, element.textContent.toLowerCase());
  return texts.get(element);
}

function matches(element, wanted) {
  const has = (node, keys) => keys.every((key) => !wanted[key] || node.dataset[key] === wanted[key]);
  if (!has(element, ["status", "model"])) return false;
  if (wanted.text && !textOf(element).includes(wanted.text)) return false;
  // The tool and the cause must belong to the same fault.
  if (!wanted.tool && !wanted.cause) return true;
  return [...element.querySelectorAll(".fault")].some((fault) => has(fault, ["tool", "cause"]));
}

function show(count) {
  const wanted = Object.fromEntries(new FormData(form));
  wanted.text = wanted.text.trim().toLowerCase();
  const found = cases.filter((element) => matches(element, wanted));
  const visible = new Set(found.slice(0, (limit = count)));
  for (const element of cases) element.toggleAttribute("hidden", !visible.has(element));
  const [some, all] = [found.length, cases.length].map((number) => number.toLocaleString("en"));
  document.getElementById("count").textContent = `${some} of ${all}, newest first`;
  document.getElementById("none").hidden = found.length > 0;
  more.hidden = found.length <= limit;
  return found;
}

// A long excerpt scrolls, so bring its marked part into view.
function centerMarks(element) {
  for (const mark of element.querySelectorAll("mark, ins")) {
    const box = mark.closest("pre");
    box.scrollTop = mark.offsetTop - box.clientHeight / 2;
  }
}

form.addEventListener("input", () => show(PAGE));
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("reset", () => setTimeout(() => show(PAGE))); // The fields are cleared after this event.
more.addEventListener("click", () => show(limit + PAGE)[limit - PAGE].querySelector("summary").focus());
document.addEventListener("toggle", (event) => event.target.open && centerMarks(event.target), true);
document.getElementById("causes")?.addEventListener("click", (event) => {
  const row = event.target.closest("button");
  if (!row) return;
  form.reset();
  for (const key of ["tool", "cause"]) form.elements[key].value = row.dataset[key];
  const [first] = show(PAGE);
  first.open = true;
  first.querySelector("summary").focus({ preventScroll: true });
  document.getElementById("cases").scrollIntoView();
});
show(PAGE);
centerMarks(cases[0]);
