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

// Returns the number of the case's faults that the filters choose, or null if they do not choose the case.
function chosenFaults(element, { text, model, ...wanted }) {
  if (model && element.dataset.model !== model) return null;
  if (text.trim() && !textOf(element).includes(text.trim().toLowerCase())) return null;
  if (wanted.status === "error") {
    if (element.dataset.status !== "error") return null;
    delete wanted.status;
  }
  // The tool, the cause and any other result must belong to the same fault, as they do in the table.
  const demands = Object.entries(wanted).filter(([, value]) => value);
  const faults = [...element.querySelectorAll(".fault")];
  const chosen = faults.filter((fault) => demands.every(([key, value]) => fault.dataset[key] === value));
  return demands.length && !chosen.length ? null : chosen.reduce((sum, fault) => sum + Number(fault.dataset.count), 0);
}

function show(count) {
  const wanted = Object.fromEntries(new FormData(form));
  const counts = cases.map((element) => chosenFaults(element, wanted));
  const found = cases.filter((_, index) => counts[index] !== null);
  const visible = new Set(found.slice(0, (limit = count)));
  for (const element of cases) element.toggleAttribute("hidden", !visible.has(element));
  const total = counts.reduce((sum, one) => sum + one, 0);
  const [faults, some, all] = [total, found.length, cases.length].map((number) => number.toLocaleString("en"));
  const text = `${faults} fault${total === 1 ? "" : "s"} in ${some} of ${all} cases, newest first`;
  document.getElementById("count").textContent = text;
  document.getElementById("none").hidden = found.length > 0;
  more.hidden = found.length <= limit;
  return found;
}

// The address holds the filters, so Back, a reload and a bookmark all restore them together with their list.
function address() {
  return "#" + new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
}

function setFilters(values) {
  for (const field of form.querySelectorAll("[name]")) {
    field.value = values[field.name] ?? "";
    if (field.selectedIndex < 0) field.value = ""; // The address is that of another report.
  }
  return show(PAGE);
}

function followAddress() {
  setFilters(Object.fromEntries(new URLSearchParams(location.hash.slice(1))));
}

function followForm() {
  show(PAGE);
  history.replaceState(null, "", address());
}

// A long excerpt scrolls, so bring its fault into view.
function centerMarks(element) {
  for (const box of element.querySelectorAll("pre")) {
    const mark = box.querySelector(".place") ?? box.querySelector("mark, ins");
    if (mark) box.scrollTop = mark.offsetTop - box.clientHeight / 2;
  }
}

async function copyCommand(button) {
  const command = button.previousElementSibling;
  try {
    await navigator.clipboard.writeText(command.textContent);
    button.textContent = "Copied";
  } catch {
    // A page that is served over plain HTTP has no clipboard.
    getSelection().selectAllChildren(command);
    button.textContent = "Selected; copy it with your keyboard";
  }
  button.addEventListener("blur", () => (button.textContent = "Copy"), { once: true });
}

form.addEventListener("input", followForm);
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("reset", () => setTimeout(followForm)); // The fields are cleared after this event.
more.addEventListener("click", () => show(limit + PAGE)[limit - PAGE].querySelector("summary").focus());
document.addEventListener("toggle", (event) => event.target.open && centerMarks(event.target), true);
document.addEventListener("click", (event) => event.target.matches(".copy") && copyCommand(event.target));
document.getElementById("causes")?.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (!button) return;
  const [first] = setFilters({ ...button.closest("tr").dataset, ...button.dataset });
  history.pushState(null, "", address());
  first.open = true;
  first.querySelector("summary").focus({ preventScroll: true });
  document.getElementById("cases").scrollIntoView();
});
addEventListener("popstate", followAddress);
followAddress();
centerMarks(cases[0]);
