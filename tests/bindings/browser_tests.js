// The test cases of test_browsers.py, which passes their settings in the environment.

import assert from "node:assert/strict";
import { statSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

const { BROWSER_NAME, BROWSER_PATH, DOWNLOAD_DIRECTORY, MARKUP } = process.env;
const { PACKAGE_DIRECTORY, SITE_DIRECTORY, SITE_URL } = process.env;
const puppeteer = createRequire(join(PACKAGE_DIRECTORY, "package.json"))("puppeteer-core");

const TIMEOUT_MS = 60000;
const PHONE_VIEWPORT = { width: 320, height: 640 };
const LAUNCH_OPTIONS = {
  chromium: {
    args: [
      "--use-fake-device-for-media-stream",
      "--use-fake-ui-for-media-stream",
      "--disable-component-update",
      ...(process.getuid?.() === 0 ? ["--no-sandbox"] : []),
    ],
    downloadBehavior: { policy: "allow", downloadPath: DOWNLOAD_DIRECTORY },
  },
  firefox: {
    browser: "firefox",
    extraPrefsFirefox: {
      "browser.download.dir": DOWNLOAD_DIRECTORY,
      "browser.download.folderList": 2,
      "browser.download.alwaysOpenPanel": false,
      "media.navigator.permission.disabled": true,
      "media.navigator.streams.fake": true,
    },
  },
};

/** Keep the start time, the length and the RMS level of each buffer that the page plays. */
function recordScheduledBuffers() {
  const start = AudioBufferSourceNode.prototype.start;
  window.scheduledBuffers = [];
  AudioBufferSourceNode.prototype.start = function (time) {
    const samples = this.buffer.getChannelData(0);
    const level = Math.sqrt(samples.reduce((sum, each) => sum + each ** 2, 0) / samples.length);
    window.scheduledBuffers.push({ time, duration: this.buffer.duration, level });
    start.call(this, time);
  };
}

/** Run `checkPage` on a new page, which must throw no error and only read from its own site. */
function testPage(name, path, checkPage) {
  return test(name, async () => {
    const [page, problems] = [await browser.newPage(), []];
    page.setDefaultTimeout(TIMEOUT_MS);
    page.on("pageerror", (error) => problems.push(error.message));
    page.on("request", (request) => {
      const isLocal = [SITE_URL, "blob:", "data:"].some((prefix) =>
        request.url().startsWith(prefix),
      );
      if (!isLocal || request.method() !== "GET") problems.push(request.url());
    });
    try {
      await page.goto(SITE_URL + path);
      await page.evaluate(recordScheduledBuffers);
      await page.evaluate(`window.player = document.querySelector("vqs-player")`);
      await checkPage(page);
      assert.deepEqual(problems, []);
    } finally {
      await page.close();
    }
  });
}

function readText(page, selector) {
  return page.$eval(selector, (element) => element.textContent);
}

function waitUntil(page, expression) {
  return page.waitForFunction(expression, { polling: 20 });
}

async function dropFiles(page, ...names) {
  const dispatchDrop = async (urls) => {
    const dataTransfer = new DataTransfer();
    for (const url of urls) {
      dataTransfer.items.add(new File([await (await fetch(url)).blob()], url.split("/").pop()));
    }
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
  };
  await page.evaluate(
    dispatchDrop,
    names.map((name) => SITE_URL + name),
  );
}

/** Click `selector`, and return the size of the download `fileName`. */
async function download(page, selector, fileName) {
  await page.click(selector);
  for (const deadline = Date.now() + TIMEOUT_MS; Date.now() < deadline; await sleep(50)) {
    const size = statSync(join(DOWNLOAD_DIRECTORY, fileName), { throwIfNoEntry: false })?.size;
    if (size) return size;
  }
  assert.fail(`${fileName} was not downloaded`);
}

async function checkPhoneLayout(page) {
  await page.setViewport(PHONE_VIEWPORT);
  assert.ok(await page.evaluate(`document.documentElement.scrollWidth <= ${PHONE_VIEWPORT.width}`));
}

const browser = await puppeteer.launch({
  executablePath: BROWSER_PATH,
  ...LAUNCH_OPTIONS[BROWSER_NAME],
});

await testPage("the player shows tags and chapters as text", "player.html", async (page) => {
  await waitUntil(page, "player.duration === 24");
  assert.equal(await readText(page, "vqs-player >>> #title"), MARKUP);
  assert.equal(await readText(page, "vqs-player >>> li:last-child span"), MARKUP);
  assert.equal(await page.$("vqs-player >>> img"), null);
  await checkPhoneLayout(page);
  await page.click("vqs-player >>> li:last-child button");
  await waitUntil(page, "player.currentTime > 12.1 && !player.paused");
  assert.equal(await readText(page, "vqs-player >>> [aria-current] span"), MARKUP);
});

await testPage("the keyboard plays, pauses and seeks", "player.html", async (page) => {
  await waitUntil(page, "player.duration");
  const pressKeys = async (...keys) => {
    for (const key of keys) await page.keyboard.press(key);
  };
  await pressKeys("Tab", "Enter");
  await waitUntil(page, "player.currentTime > 0.2 && scheduledBuffers.length >= 8");
  await pressKeys("Tab", " ");
  assert.ok(await page.evaluate("player.paused"));
  const [first, second] = (await page.evaluate("scheduledBuffers")).slice(6);
  assert.ok(
    Math.abs(first.time + first.duration - second.time) < 1e-9,
    "the buffers are contiguous",
  );
  assert.ok(first.level > 0.001);
  await pressKeys("Home", "ArrowRight", "ArrowRight", "ArrowLeft");
  assert.equal(await page.evaluate("player.currentTime"), 5);
  await page.evaluate("player.currentTime = 23.7; player.play()");
  await waitUntil(page, "player.ended");
});

await testPage("a new src plays while the last one is loading", "player.html", async (page) => {
  await waitUntil(page, "player.duration");
  await page.click("vqs-player >>> #title");
  const isPaused = await page.evaluate(`
    player.src = "long.vqs";
    player.play();
    player.src = "talk.vqs";
    player.play().then(() => player.paused)`);
  assert.equal(isPaused, false);
});

await testPage("a 3 h file is decoded only as it plays", "player.html", async (page) => {
  await waitUntil(page, "player.duration");
  await page.evaluate(`player.src = "long.vqs"; player.currentTime = 10000; 0`);
  await page.click("vqs-player >>> #toggle");
  await waitUntil(page, "player.currentTime > 10000.2");
  assert.equal(await readText(page, "vqs-player >>> #title"), "Long");
  assert.match(await readText(page, "vqs-player >>> #duration"), /^3:00:0\d$/);
  await page.evaluate("player.remove()");
  assert.ok(await page.evaluate("player.paused && scheduledBuffers.length < 100"));
});

await testPage("the player reports errors and recovers", "player.html", async (page) => {
  const messages = {
    "truncated.vqs": /truncated/,
    "missing.vqs": /404/,
    "own.vqs": /another codebook/,
  };
  for (const [name, message] of Object.entries(messages)) {
    await page.evaluate(`player.src = "${name}"`);
    await waitUntil(page, "player.error");
    assert.match(await readText(page, "vqs-player >>> #message"), message);
  }
  await page.evaluate(`player.model = "own.vqm"`);
  await waitUntil(page, "player.duration > 6 && !player.error");
});

await testPage("the page encodes, plays and saves an audio file", "codec/", async (page) => {
  await (await page.$("#file")).uploadFile(join(SITE_DIRECTORY, "stereo.flac"));
  await page.waitForSelector("#comparison", { visible: true });
  // The first two changes interrupt an encoding.
  for (const bitrate of [12000, 250, 1100]) {
    await page.click(`input[value="${bitrate}"]`);
    assert.equal(await page.$eval("#denoise", (box) => box.checked), bitrate < 4800);
  }
  await page.waitForSelector("#save-vqs:enabled");
  for (const track of ["decoded", "original"]) {
    await page.click(`#${track} button`);
    await waitUntil(page, `document.querySelector("#position").value > 0.1`);
    assert.equal(await page.$eval("[aria-pressed=true]", (button) => button.parentNode.id), track);
  }
  assert.ok(await page.evaluate("scheduledBuffers.some((each) => each.level > 0.01)"));
  const size = await download(page, "#save-vqs", "stereo-1100.vqs");
  assert.equal(await readText(page, "#byte-count"), `${size}`);
  assert.equal(await readText(page, "#packet-count"), `${Math.ceil(size / 200)}`);
  await download(page, "#save-wav", "stereo-1100.wav");
  await checkPhoneLayout(page);
});

await testPage("the page encodes the microphone and the sample", "codec/", async (page) => {
  await page.click("#record");
  await waitUntil(page, `document.querySelector("#recorded-time").textContent !== "0:00"`);
  await page.click("#record");
  await page.waitForSelector("#save-vqs:enabled");
  assert.equal(await readText(page, "#source-name"), "recording");
  await page.click("#sample");
  await waitUntil(page, `document.querySelector("#source-summary").textContent === "7.1 s"`);
  await page.waitForSelector("#save-vqs:enabled");
  assert.equal(await readText(page, "#packet-count"), "4");
});

await testPage("the page plays dropped files", "codec/", async (page) => {
  // A real drop is a user's gesture, which allows playback, but a synthetic one is not.
  await page.click("h1");
  await dropFiles(page, "talk.vqs");
  await waitUntil(page, "player.currentTime > 0.1");
  await checkPhoneLayout(page);
  await dropFiles(page, "own.vqs");
  await waitUntil(page, `document.querySelector("#status").textContent.includes(".vqm")`);
  await dropFiles(page, "own.vqm");
  await waitUntil(page, "player.duration < 7 && player.currentTime > 0.1");
  await dropFiles(page, "derived.vqb", "derived.vqs");
  await waitUntil(page, "player.duration === 3 && player.currentTime > 0.1");
  await dropFiles(page, "notes.txt");
  await waitUntil(page, `document.querySelector("#error").textContent.includes("notes.txt")`);
  assert.ok(await page.evaluate("player.paused"));
});

await browser.close();
