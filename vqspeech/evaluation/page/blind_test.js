// A blind A/B test. It plays detached audio elements, so that no player reveals the version.

const SIGNIFICANCE_LEVEL = 0.05;
// The count is fixed, because the sign test is invalid if the listener chooses when to stop.
const TRIAL_COUNT = 12;
// A vote requires this much playback of both A and B, or half of a shorter excerpt.
const MIN_PLAYED_SECONDS = 0.5;

// Returns the two-sided p-value of the sign test.
function computeSignTestPValue(wins, losses) {
  const count = wins + losses;
  let logTerm = -count * Math.LN2;
  let tail = 0;
  for (let k = 0; k <= Math.min(wins, losses); k++) {
    tail += Math.exp(logTerm);
    logTerm += Math.log((count - k) / (k + 1));
  }
  return Math.min(1, 2 * tail);
}

function summarizeTest({ versions, trials }) {
  const countVotes = (label) => trials.filter(({ preferred }) => preferred === label).length;
  const wins = versions.map(countVotes);
  const complete = trials.length === TRIAL_COUNT;
  const pValue = complete ? computeSignTestPValue(...wins) : null;
  return { versions, wins, ties: countVotes(null), complete, chance: pValue, trials };
}

function describeTest({ versions, wins, ties, complete, chance: pValue, trials }) {
  const votes = `Votes: ${wins[0]} for ${versions[0]}, ${wins[1]} for ${versions[1]} and ${ties} for no difference.`;
  if (!complete) {
    return `Stopped after ${trials.length} of ${TRIAL_COUNT} trials, so there is no verdict. ${votes}`;
  }
  const winner = versions[wins[0] > wins[1] ? 0 : 1];
  const verdict = pValue < SIGNIFICANCE_LEVEL ? `You prefer ${winner}` : "That shows no clear preference";
  return (
    `All ${TRIAL_COUNT} trials are done. ${votes} ` +
    `${verdict}: random guessing gives a split at least this uneven ${(100 * pValue).toFixed(1)}% of the time.`
  );
}

function hasBeenPlayed({ played, duration }) {
  let seconds = 0;
  for (let index = 0; index < played.length; index++) {
    seconds += played.end(index) - played.start(index);
  }
  return seconds >= Math.min(MIN_PLAYED_SECONDS, duration / 2);
}

function setUpBlindTest(section) {
  const findElement = (selector) => section.querySelector(selector);
  const examples = [...document.querySelectorAll(".example")];
  const versionSelects = [...section.querySelectorAll("select")];
  const playButtons = [...section.querySelectorAll("[data-play]")];
  const voteButtons = [...section.querySelectorAll("[data-vote]")];
  const status = findElement("[role=status]");
  const labels = [...examples[0].querySelectorAll("figure")].map(({ dataset }) => dataset.label);
  // Local pages can share one storage area, so the key identifies this page's audio.
  const storageKey = `vqspeech-blind-test-${section.dataset.storageKey}`;
  // `active` is the running test: its two versions, its completed trials and its current trial.
  let state = { tests: [], active: null };
  let audioByName = {};
  let lastPlayed;

  function accessStorage(operation) {
    try {
      operation();
    } catch (error) {
      if (!(error instanceof DOMException)) throw error;
      findElement(".storage-error").hidden = false;
    }
  }

  function loadState() {
    accessStorage(() => (state = JSON.parse(localStorage.getItem(storageKey)) ?? state));
    renderState();
  }

  function commitState() {
    accessStorage(() => localStorage.setItem(storageKey, JSON.stringify(state)));
    renderState();
    (state.active ? playButtons[0] : findElement(".start")).focus();
  }

  function updateButtons() {
    if (!state.active) return;
    for (const button of playButtons) {
      button.setAttribute("aria-pressed", !audioByName[button.dataset.play].paused);
    }
    const canVote = hasBeenPlayed(audioByName.A) && hasBeenPlayed(audioByName.B);
    for (const button of voteButtons) button.disabled = !canVote;
  }

  function renderTrial({ trials, current }) {
    const example = examples.find(({ dataset }) => dataset.name === current.file);
    for (const name of ["A", "B", "original"]) {
      const { src } = findVersion(example, current[name] ?? labels[0]).querySelector("audio");
      const audio = (audioByName[name] = new Audio(src));
      audio.onplay = audio.onpause = audio.ontimeupdate = updateButtons;
    }
    lastPlayed = null;
    status.textContent = `Trial ${trials.length + 1} of ${TRIAL_COUNT}: ${current.file}`;
    Object.assign(findElement("progress"), { max: TRIAL_COUNT, value: trials.length });
    updateButtons();
  }

  function renderState() {
    const { tests, active } = state;
    for (const audio of Object.values(audioByName)) audio.pause();
    audioByName = {};
    findElement(".setup").hidden = Boolean(active);
    findElement(".trial").hidden = !active;
    findElement(".save").hidden = Boolean(active) || !tests.length;
    if (active) renderTrial(active);
    else status.textContent = tests.length ? describeTest(tests.at(-1)) : "";
  }

  function createRandomTrial({ versions, trials }) {
    const candidates = examples.filter((example) =>
      versions.every((label) => findVersion(example, label)),
    );
    const [A, B] = Math.random() < 0.5 ? versions : versions.toReversed();
    return { file: candidates[trials.length % candidates.length].dataset.name, A, B };
  }

  function endTest() {
    if (state.active.trials.length) state.tests.push(summarizeTest(state.active));
    state.active = null;
  }

  for (const button of playButtons) {
    button.onclick = () => {
      const audio = audioByName[button.dataset.play];
      if (!audio.paused) return audio.pause();
      playExclusively(audio, lastPlayed && !lastPlayed.ended ? lastPlayed.currentTime : 0);
      lastPlayed = audio;
    };
  }
  for (const button of voteButtons) {
    button.onclick = () => {
      const { trials, current } = state.active;
      trials.push({ ...current, preferred: current[button.dataset.vote] ?? null });
      if (trials.length === TRIAL_COUNT) endTest();
      else state.active.current = createRandomTrial(state.active);
      commitState();
    };
  }
  findElement(".start").onclick = () => {
    const versions = versionSelects.map(({ selectedIndex }) => labels[selectedIndex]);
    if (versions[0] === versions[1]) {
      status.textContent = "Choose two different versions.";
      return;
    }
    activeAudio?.pause();
    state.active = { versions, trials: [] };
    state.active.current = createRandomTrial(state.active);
    commitState();
  };
  findElement(".stop").onclick = () => {
    endTest();
    commitState();
  };
  findElement(".save").onclick = () => {
    const link = document.createElement("a");
    const text = JSON.stringify(state.tests, null, 2);
    link.href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
    link.download = "blind-test.json";
    link.click();
  };
  // Another tab's votes are loaded, so that the next write from this tab does not replace them.
  addEventListener("storage", ({ key }) => key === storageKey && loadState());
  addEventListener("pageshow", ({ persisted }) => persisted && loadState());
  loadState();
}

document.querySelectorAll("#blind").forEach(setUpBlindTest);
