"""Text formatting for a terminal."""


def escape_control_characters(text: str) -> str:
    """Escape unprintable characters in `text`, so that a file name cannot control the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def format_aligned_table(rows: list[list[str]]) -> str:
    """Format `rows` as a table, with the first column left-aligned and the others right-aligned."""
    rows = [list(map(escape_control_characters, row)) for row in rows]
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]).rstrip()
        for name, *cells in rows
    )
