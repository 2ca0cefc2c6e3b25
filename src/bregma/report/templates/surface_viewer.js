"use strict";
(async () => {
  const root = document.getElementById("surface-viewer");
  const form = root.querySelector("form");
  const canvas = root.querySelector("canvas");
  if (!document.createElement("canvas").getContext("webgl2")) {
    root.textContent = "The 3D view needs WebGL 2, which this browser doesn't offer.";
    return;
  }

  const SIDES = ["Left", "Right"];
  const GAP_MM = 4;
  const decodeArray = (text, Type) =>
    new Type(Uint8Array.from(atob(text), (character) => character.charCodeAt(0)).buffer);
  const data = JSON.parse(root.querySelector("script").textContent);
  const faces = Uint32Array.from(decodeArray(data.faces, Uint16Array));
  const overlays = data.overlays.map((overlay) => ({
    ...overlay,
    indices: decodeArray(overlay.indices, Uint16Array),
  }));
  const vertexCount = overlays[0].indices.length / 2;
  let sides = [];

  function showClosestVertex([x, y, z]) {
    let closest = { distance: 5 };
    viewer.meshes.forEach(({ pts }, meshIndex) => {
      for (let i = 0; i < vertexCount; i++) {
        const distance = Math.hypot(pts[3 * i] - x, pts[3 * i + 1] - y, pts[3 * i + 2] - z);
        if (distance < closest.distance) closest = { distance, side: sides[meshIndex], vertex: i };
      }
    });
    if (closest.side === undefined) return;
    const index = closest.side * vertexCount + closest.vertex;
    const texts = overlays.map((overlay) => overlay.texts[overlay.indices[index]]).filter(Boolean);
    form.elements.selection.value = [SIDES[closest.side], ...texts.reverse()].join(", ");
  }

  const backdrop = getComputedStyle(canvas.parentNode).backgroundColor.match(/\d+/g).map(Number);
  const viewer = new niivue.Niivue({
    backColor: [...backdrop.map((level) => level / 255), 1],
    show3Dcrosshair: false,
    isOrientCube: true,
    dragAndDropEnabled: false,
    scrollRequiresFocus: true,
    logLevel: "error",
    onLocationChange: (location) => showClosestVertex(location.mm),
  });
  await viewer.attachToCanvas(canvas);
  viewer.setSliceType(viewer.sliceTypeRender);

  function buildMesh(side) {
    const coordinates = decodeArray(data.surfaces[form.elements.surface.value], Int16Array);
    const points = Float32Array.from(
      coordinates.subarray(3 * side * vertexCount, 3 * (side + 1) * vertexCount),
      (value) => value * data.step_mm,
    );
    if (sides.length > 1) {
      const halfWidth = points.reduce((max, value, i) => (i % 3 ? max : Math.max(max, value)), 0);
      for (let i = 0; i < points.length; i += 3) points[i] += (2 * side - 1) * (halfWidth + GAP_MM);
    }
    const { colours, indices } = overlays[form.elements.overlay.value];
    const rgba = new Uint8Array(4 * vertexCount).fill(255);
    for (let i = 0; i < vertexCount; i++) rgba.set(colours[indices[side * vertexCount + i]], 4 * i);
    return new niivue.NVMesh(points, faces, SIDES[side], rgba, 1, true, viewer.gl);
  }

  function updateScene(event) {
    sides = form.elements.hemisphere.value.split(" ").map(Number);
    for (const mesh of [...viewer.meshes]) viewer.removeMesh(mesh);
    for (const mesh of sides.map(buildMesh)) {
      viewer.addMesh(mesh);
      viewer.setMeshShader(mesh.id, "Matte");
    }
    if (!event || event.target.name === "hemisphere") {
      const [azimuth, elevation] = sides.length > 1 ? [0, 90] : [sides[0] ? 270 : 90, 0];
      viewer.setRenderAzimuthElevation(azimuth, elevation);
      viewer.setScale(sides.length > 1 ? 1 : 1.25);
      form.elements.selection.value = "";
    }
    viewer.drawScene();
  }

  updateScene();
  form.addEventListener("input", updateScene);
  root.dataset.ready = "yes";
})();
