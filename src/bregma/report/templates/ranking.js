"use strict";
const form = document.getElementById("ranking");
const cases = [...form.querySelectorAll(".case")];
let hasUnsavedRanks = false;

function getRankedCases() {
  return cases.flatMap((section) => {
    const checkedInputs = [...section.querySelectorAll("input:checked")];
    if (checkedInputs.length < section.querySelectorAll("figure").length) return [];
    return [Object.fromEntries(checkedInputs.map((input) => [input.name, Number(input.value)]))];
  });
}

function showProgress() {
  const count = getRankedCases().length;
  form.elements.progress.value = `${count} of ${cases.length} cases ranked`;
  form.elements.save.disabled = count === 0;
}

form.addEventListener("input", () => {
  hasUnsavedRanks = true;
  showProgress();
});
form.elements.save.addEventListener("click", () => {
  const { format, version } = form.dataset;
  const ranks = { format, format_version: Number(version), cases: getRankedCases() };
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([JSON.stringify(ranks, null, 2)]));
  link.download = "ranks.json";
  link.click();
  hasUnsavedRanks = false;
});
addEventListener("beforeunload", (event) => hasUnsavedRanks && event.preventDefault());
addEventListener("pageshow", showProgress);
