"""The paths of pages and figures, relative to `--out`, and the links between them."""

from amcbench.leaderboard.row import Row
from amcbench.leaderboard.tables import Table
from amcbench.report import markdown
from amcbench.report.summary import OUTSIDE_WEIGHTS_NOTE
from amcbench.utils.files import hash_json, slugify

FRONT_PAGE = "README.md"
PAGES_DIRECTORY, FIGURES_DIRECTORY = "pages", "figures"
QUOTED_PAGE = f"{PAGES_DIRECTORY}/quoted.md"


def get_page_path(table: Table, topic: str) -> str:
    return f"{PAGES_DIRECTORY}/{table.name}/{topic}.md"


def get_model_page_path(table: Table, row: Row) -> str:
    return get_page_path(table, f"models/{make_file_stem(row.label)}")


def get_figure_path(table: Table, topic: str) -> str:
    """Return the path without a suffix, since each figure is both a PNG and a PDF."""
    return f"{FIGURES_DIRECTORY}/{table.name}/{topic}"


def get_model_figure_path(table: Table, row: Row, topic: str) -> str:
    return get_figure_path(table, f"models/{make_file_stem(row.label)}-{topic}")


def get_impairment_figure_path(table: Table, impairment: str) -> str:
    return get_figure_path(table, f"impairments/{make_file_stem(impairment)}")


def make_file_stem(name: str) -> str:
    """Return a file stem that is unique to `name`, even on a case-insensitive file system."""
    lowercase_slug = slugify(name).lower()
    return lowercase_slug if lowercase_slug == name else f"{lowercase_slug}-{hash_json(name)[:8]}"


def get_relative_path(target: str, page: str) -> str:
    """Return the path of `target` relative to `page`."""
    return "../" * page.count("/") + target


def format_header(page: str, title: str, table: Table) -> str:
    """Format a page's heading, its link to the front page and its data description."""
    front_page_link = markdown.format_link("Leaderboard", get_relative_path(FRONT_PAGE, page))
    has_outside_weights = any(row.has_outside_weights for row in table.rows + table.variants)
    return "\n\n".join(
        [
            markdown.format_heading(1, title),
            f"{front_page_link} / {markdown.escape_text(table.title)}",
            markdown.format_definitions(
                {"Data": table.data_description, "Note": OUTSIDE_WEIGHTS_NOTE * has_outside_weights}
            ),
        ]
    )


def format_figure(page: str, description: str, stem: str) -> str:
    return markdown.format_figure(description, get_relative_path(stem, page))


def get_model_links(page: str, table: Table) -> dict[str, str]:
    return {
        row.name: get_relative_path(get_model_page_path(table, row), page) for row in table.rows
    }
