"""Writing a test's input file."""


def saved(tmp_path, content, name="file"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / name
