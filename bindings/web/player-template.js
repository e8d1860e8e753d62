// The markup and the style of <vqs-player>.

const styleSheet = new CSSStyleSheet();
styleSheet.replaceSync(`
  :host {
    --accent: var(--vqs-accent, #0b6bcb);
    --tint: color-mix(in srgb, currentColor 9%, transparent);
    display: block; box-sizing: border-box; padding: 12px 16px; border-radius: 12px;
    border: 1px solid color-mix(in srgb, currentColor 18%, transparent);
    line-height: 1.4; overflow-wrap: anywhere;
  }
  :host([hidden]), [hidden], #heading > :empty, #message:empty { display: none; }
  * { box-sizing: border-box; }
  :focus-visible { outline: 2px solid var(--accent); outline-offset: 2px; }
  button { border: 0; background: none; color: inherit; font: inherit; cursor: pointer; }
  #heading > * { display: block; }
  #heading:has(:not(:empty)) { margin-bottom: 8px; }
  #artist, time, dt, summary { opacity: 0.75; }
  #controls { display: flex; align-items: center; gap: 10px; }
  #toggle {
    flex: none; width: 44px; height: 44px; padding: 10px; border-radius: 50%;
    background: var(--accent); fill: var(--vqs-icon-color, #fff);
  }
  #toggle:disabled { opacity: 0.4; cursor: default; }
  #toggle svg { display: block; }
  #toggle[aria-label="Play"] .pause, #toggle[aria-label="Pause"] .play { display: none; }
  #slider { flex: 1; min-width: 0; height: 44px; margin: 0; accent-color: var(--accent); }
  time { font-size: 0.875em; font-variant-numeric: tabular-nums; white-space: nowrap; }
  #message { margin: 8px 0 0; }
  #chapters { max-height: 264px; margin: 8px -8px 0; padding: 0; overflow-y: auto; list-style: none; }
  #chapters button {
    display: flex; justify-content: space-between; align-items: center; gap: 12px; width: 100%;
    min-height: 44px; padding: 4px 8px; border-radius: 8px; text-align: start; outline-offset: -2px;
  }
  #chapters button:hover, #chapters [aria-current] { background: var(--tint); }
  #chapters [aria-current] { font-weight: 600; }
  summary { padding: 12px 0 4px; cursor: pointer; }
  dl { display: grid; grid-template-columns: fit-content(35%) 1fr; gap: 4px 16px; margin: 4px 0 0; }
  dd { margin: 0; white-space: pre-wrap; }
`);

const MARKUP = `
  <div id="heading" part="heading"><b id="title" dir="auto"></b><span id="artist" dir="auto"></span></div>
  <div id="controls" part="controls" role="group" aria-label="Audio player">
    <button id="toggle" part="button" aria-label="Play">
      <svg viewBox="0 0 24 24" aria-hidden="true">
        <path class="play" d="M7 4v16l13-8z"/><path class="pause" d="M6 5h4v14H6zm8 0h4v14h-4z"/>
      </svg>
    </button>
    <time id="elapsed"></time>
    <input id="slider" part="slider" type="range" aria-label="Position" step="any" value="0">
    <time id="duration"></time>
  </div>
  <p id="message" part="message" role="status"></p>
  <ol id="chapters" part="chapters" aria-label="Chapters"></ol>
  <details id="details" part="tags"><summary>Tags</summary><dl id="tags"></dl></details>
`;

/** Give `host` a shadow tree, and return the elements of that tree by their IDs. */
export function attachTemplate(host) {
  const root = host.attachShadow({ mode: "open" });
  root.adoptedStyleSheets = [styleSheet];
  root.innerHTML = MARKUP;
  return Object.fromEntries([...root.querySelectorAll("[id]")].map((each) => [each.id, each]));
}
