"""Payload reading, writing and reconstruction, as specified in `docs/payload.md`."""
