"""The framing of segments in files and packets, as specified in `docs/formats.md`."""
