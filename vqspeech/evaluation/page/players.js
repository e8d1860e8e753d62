// The audio players. A file's versions share one playback position, and only one plays at a time.

const SEEK_SECONDS = { ArrowLeft: -0.5, ArrowDown: -0.5, ArrowRight: 0.5, ArrowUp: 0.5 };

let activeAudio = null;

function playExclusively(audio, seconds) {
  if (activeAudio !== audio) activeAudio?.pause();
  activeAudio = audio;
  audio.currentTime = seconds;
  // Switching versions quickly aborts the pending play request, which is expected.
  audio.play().catch((error) => {
    if (error.name !== "AbortError") throw error;
  });
}

function findVersion(example, label) {
  return [...example.querySelectorAll("figure")].find((figure) => figure.dataset.label === label);
}

function setUpExample(example) {
  const duration = Number(example.dataset.seconds);
  const playButton = example.querySelector(".toggle");
  const seekBar = example.querySelector("input");
  const versions = [...example.querySelectorAll("figure")].map((figure) => ({
    audio: figure.querySelector("audio"),
    button: figure.querySelector("button"),
    spectrogram: figure.querySelector("img"),
  }));
  let currentVersion = versions[0];
  let animationFrameId;

  function renderPosition() {
    const { currentTime, paused } = currentVersion.audio;
    const timeText = `${currentTime.toFixed(1)} s`;
    seekBar.value = currentTime;
    seekBar.setAttribute("aria-valuetext", timeText);
    example.querySelector(".clock").textContent = timeText;
    example.style.setProperty("--position", `${(100 * currentTime) / duration}%`);
    playButton.textContent = paused ? "Play" : "Pause";
    cancelAnimationFrame(animationFrameId);
    if (!paused) animationFrameId = requestAnimationFrame(renderPosition);
  }

  function getResumePosition() {
    return currentVersion.audio.ended ? 0 : currentVersion.audio.currentTime;
  }

  function playVersion(version, seconds = getResumePosition()) {
    currentVersion.button.setAttribute("aria-pressed", false);
    currentVersion = version;
    currentVersion.button.setAttribute("aria-pressed", true);
    playExclusively(currentVersion.audio, seconds);
  }

  function togglePlayback(version) {
    if (version === currentVersion && !currentVersion.audio.paused) currentVersion.audio.pause();
    else playVersion(version);
  }

  function seekTo(seconds) {
    currentVersion.audio.currentTime = Math.min(Math.max(seconds, 0), duration);
    renderPosition();
  }

  for (const version of versions) {
    version.audio.controls = false;
    version.audio.onplay = version.audio.onpause = renderPosition;
    version.button.onclick = () => togglePlayback(version);
    version.spectrogram.onclick = ({ offsetX }) =>
      playVersion(version, (duration * offsetX) / version.spectrogram.clientWidth);
  }
  playButton.onclick = () => togglePlayback(currentVersion);
  seekBar.oninput = () => seekTo(seekBar.valueAsNumber);
  seekBar.onkeydown = (event) => {
    const { currentTime } = currentVersion.audio;
    if (event.key in SEEK_SECONDS) seekTo(currentTime + SEEK_SECONDS[event.key]);
    else if (event.key === " ") togglePlayback(currentVersion);
    else return;
    event.preventDefault();
  };
}

for (const element of document.querySelectorAll(".scripted")) element.hidden = false;
document.querySelectorAll(".example").forEach(setUpExample);
