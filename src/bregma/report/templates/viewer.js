"use strict";
(async () => {
  const root = document.getElementById("viewer");
  const form = root.querySelector("form");
  const canvas = root.querySelector("canvas");
  const layers = [...root.querySelectorAll("script")];
  if (!document.createElement("canvas").getContext("webgl2")) {
    root.textContent = "The viewer needs WebGL 2, which this browser doesn't offer.";
    return;
  }

  const backdrop = getComputedStyle(canvas.parentNode).backgroundColor.match(/\d+/g).map(Number);
  const showPosition = (mm) => {
    const sides = ["LR", "PA", "IS"];
    const parts = sides.map((ends, i) => `${ends[+(mm[i] >= 0)]} ${Math.abs(mm[i]).toFixed(1)}`);
    form.elements.position.value = `${parts.join("  ")} mm`;
  };
  const viewer = new niivue.Niivue({
    backColor: [...backdrop.map((level) => level / 255), 1],
    fontColor: [1, 1, 1, 1],
    crosshairColor: [0.3, 0.75, 0.5, 1],
    crosshairGap: 12,
    crosshairWidth: 0.6,
    multiplanarPadPixels: 24,
    fontMinPx: 16,
    dragAndDropEnabled: false,
    dragMode: niivue.DRAG_MODE.pan,
    isRadiologicalConvention: false,
    showAllOrientationMarkers: true,
    multiplanarShowRender: niivue.SHOW_RENDER.NEVER,
    scrollRequiresFocus: true,
    logLevel: "error",
    onLocationChange: (location) => showPosition(location.mm),
  });
  await viewer.attachToCanvas(canvas);

  // Code 0 is transparent, 1 to 4 are the backdrop, and 5 to 255 run through the layer's colours.
  function buildColourMap(layer) {
    const ramp = JSON.parse(layer.dataset.colours);
    if (ramp.length === 1) ramp.push(ramp[0]);
    const isScan = layer.dataset.kind === "scan";
    const stops = [...Array(2).fill(isScan ? backdrop : ramp[0]), ...ramp];
    const [R, G, B] = [0, 1, 2].map((channel) => stops.map((colour) => colour[channel]));
    const I = [0, 4, ...ramp.map((_, i) => 5 + Math.round((250 * i) / (ramp.length - 1)))];
    return { R, G, B, I, A: I.map((code) => (code || isScan ? 255 : 0)) };
  }

  function getOpacity(layer, index) {
    const { name, kind, state } = layer.dataset;
    const formData = new FormData(form);
    if (state && state !== formData.get("state")) return 0;
    if (kind === "scan") return index ? Number(formData.get("fade")) : 1;
    if (!formData.getAll("layer").includes(name)) return 0;
    return kind === "map" ? 0.65 : 0.85;
  }

  function moveCrosshair(text) {
    const mm = text.split(" ").map(Number);
    viewer.scene.crosshairPos = viewer.mm2frac(mm);
    viewer.drawScene();
    showPosition(mm);
  }

  for (const [index, layer] of layers.entries()) {
    viewer.addColormap(`layer${index}`, buildColourMap(layer));
    const volume = await niivue.NVImage.loadFromBase64({
      base64: layer.textContent,
      name: `layer${index}.nii.gz`,
      colormap: `layer${index}`,
      opacity: getOpacity(layer, index),
    });
    Object.assign(volume, { cal_min: 0, cal_max: 255 });
    viewer.volumes.push(volume);
  }
  viewer.setVolume(viewer.volumes[0], 0);
  moveCrosshair(root.dataset.centre);

  form.addEventListener("input", () => {
    layers.forEach((layer, index) => (viewer.volumes[index].opacity = getOpacity(layer, index)));
    viewer.updateGLVolume();
  });
  const convention = document.getElementById("convention");
  const applyConvention = () =>
    viewer.setRadiologicalConvention(convention?.elements.convention.value === "radiological");
  convention?.addEventListener("input", applyConvention);
  applyConvention();
  for (const button of document.querySelectorAll("button.jump")) {
    button.addEventListener("click", () => {
      moveCrosshair(button.dataset.point);
      root.scrollIntoView({ block: "center" });
    });
  }
  root.dataset.ready = "yes";
})();
