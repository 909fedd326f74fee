// Draws the Mermaid diagrams of a page. Without a network, their text is shown.
if (document.querySelector(".mermaid")) {
  const { default: mermaid } = await import("https://cdn.jsdelivr.net/npm/mermaid@11/dist/mermaid.esm.min.mjs");
  mermaid.initialize({ startOnLoad: false });
  await mermaid.run();
}
