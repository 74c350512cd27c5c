from mnistlab.records.folder import Journal


def steps(journal):
    return [entry["step"] for entry in journal.read()]


def test_a_reader_takes_up_where_it_stopped(tmp_path):
    writer, reader = Journal(path := tmp_path / "log"), Journal(path)
    assert steps(reader) == []
    writer.append({"step": 1})
    assert steps(reader) == [1]
    with path.open("ab", buffering=0) as file:
        file.write(b'[]\n{}\n\0\0\n{"step": 2}\n{"step"')
        assert steps(reader) == [2]
        file.write(b": 3}\n")
    assert steps(reader) == [3]
    assert steps(reader) == []
    assert steps(Journal(path)) == [1, 2, 3]


def test_a_reader_notices_that_the_file_was_rewritten(tmp_path):
    writer, reader = Journal(tmp_path / "log"), Journal(tmp_path / "log")
    for step in (1, 2):
        writer.append({"step": step, "time": 1})
    assert steps(reader) == [1, 2]
    writer.keep(lambda entry: entry["step"] < 2)
    for step in (2, 3):
        writer.append({"step": step, "time": 2})
    assert steps(reader) == [1, 2, 3]
