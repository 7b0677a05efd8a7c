import pytest

from amcbench.plugin.reference import ComponentReference


@pytest.mark.parametrize(
    ("text", "fields", "qualified_name", "label"),
    [
        ("cnn2", ("", "cnn2", {}), "cnn2", "cnn2"),
        ("net.py", ("net.py", "", {}), "net.py", ""),
        (
            "a/b.py:Net:k=3:d=1",
            ("a/b.py", "Net", {"k": "3", "d": "1"}),
            "a/b.py:Net",
            "Net:d=1:k=3",
        ),
        (r"C:\a.py:Net", (r"C:\a.py", "Net", {}), r"C:\a.py:Net", "Net"),
        ("net:a=x.py:b=2", ("", "net", {"a": "x.py", "b": "2"}), "net", "net:a=x.py:b=2"),
    ],
)
def test_reference_parses_file_name_and_options(text, fields, qualified_name, label):
    reference = ComponentReference.parse(text)
    assert reference == ComponentReference(*fields)
    assert (reference.qualified_name, reference.label) == (qualified_name, label)
