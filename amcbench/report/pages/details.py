"""Renders a table's details, variants, robustness and model pages."""

import math
from collections.abc import Iterator, Sequence

from amcbench.leaderboard.evaluations import (
    EvaluationGroup,
    filter_averaged_sweeps,
    group_by_impairment,
    group_by_other_dataset,
    select_scenario_results,
)
from amcbench.leaderboard.load import Leaderboard
from amcbench.leaderboard.papers import get_sweep_values, select_sweep_rows
from amcbench.leaderboard.row import SCORE_NAMES, Row
from amcbench.leaderboard.tables import Table
from amcbench.plugin.components import Paper
from amcbench.plugin.recipe import abbreviate_recipe_field
from amcbench.records.record import Record
from amcbench.records.spec import ComponentSpec
from amcbench.report import layout, markdown, summary
from amcbench.report.evaluations import (
    build_robustness_table,
    build_scores_table,
)
from amcbench.report.figures import get_sweep_topic, list_overview_topics
from amcbench.report.pages.provenance import render_provenance
from amcbench.report.scenarios import build_scenario_tables
from amcbench.report.text import TextTable, format_measurement, format_number, format_percent

RUN_HEADINGS = (
    "Seed",
    *(f"{score.title()} %" for score in SCORE_NAMES),
    "Validation loss",
    "Best epoch",
    "Minutes",
)


def render_details_page(table: Table) -> str:
    if not table.rows:
        return ""
    page = layout.get_page_path(table, "details")
    blocks, links = (
        [layout.format_header(page, "Details", table)],
        layout.get_model_links(page, table),
    )
    for title, text_table in _build_detail_tables(table):
        blocks += [markdown.format_heading(2, title), markdown.format_table(text_table, links)]
    if topics := list_overview_topics(table):
        blocks.append("## Figures")
    for topic, description in topics.items():
        blocks.append(layout.format_figure(page, description, layout.get_figure_path(table, topic)))
    recipe = {
        abbreviate_recipe_field(name): table.recipe.format_value(name)
        for name in table.recipe_values
    }
    conditions = {
        "Table": table.name,
        "Data identity": table.rows[0].runs[0].spec.data[:16],
        "Protocol": str(table.protocol),
        "Recipe": ", ".join(f"{name}={value}" for name, value in recipe.items()),
    }
    return markdown.join_blocks(*blocks, "## Conditions", markdown.format_definitions(conditions))


def _build_detail_tables(table: Table) -> Iterator[tuple[str, TextTable]]:
    rows = table.rows
    scores = [
        [
            row.name,
            *(format_percent(row.get_test_score(score)) for score in SCORE_NAMES),
            format_number(row.validation_loss, ".4f"),
            summary.format_seed_count(row),
        ]
        for row in rows
    ]
    headings = [
        "Model",
        *(f"{score.title()} %" for score in SCORE_NAMES),
        "Validation loss",
        "Seeds",
    ]
    note = "F1, precision and recall are means over the classes."
    yield "Scores", TextTable(headings, scores, notes=[note])
    if bands := table.snr_bands:
        cells = [
            [
                row.name,
                *(format_percent(row.get_pooled_accuracy(indices)) for indices in bands.values()),
            ]
            for row in rows
        ]
        yield "Accuracy by SNR band (%)", TextTable(["Model", *bands], cells)
    cells = [
        [row.name, *(format_percent(rate, 1) for rate in row.get_accuracy_by_class())]
        for row in rows
    ]
    yield (
        "Accuracy by class, over all test frames (%)",
        TextTable(["Model", *table.data.classes], cells),
    )
    for device in table.devices:
        cells = [
            [row.name, *summary.format_time_cells(row.timings[device])]
            for row in rows
            if device in row.timings
        ]
        yield f"Time on {device.label}", TextTable(["Model", *summary.TIME_HEADINGS], cells)


def render_variants_page(table: Table, papers: Sequence[Paper]) -> str:
    if not table.variants:
        return ""
    page = layout.get_page_path(table, "variants")
    blocks = [
        layout.format_header(page, "Variants and sweeps", table),
        "A variant is a model with changed options. Choosing among variants by their test scores "
        "would spend the test split, so only validation scores are shown.",
    ]
    for paper in papers:
        for sweep in paper.sweeps:
            if not (rows := select_sweep_rows(sweep, table)):
                continue
            cells = [
                [
                    *map(str, get_sweep_values(sweep, row)),
                    row.name,
                    *summary.format_validation_cells(row),
                ]
                for row in rows
            ]
            headings = [*sweep.options, "Model", *summary.VALIDATION_HEADINGS]
            stem = layout.get_figure_path(table, get_sweep_topic(paper, sweep))
            blocks += [
                markdown.format_heading(2, sweep.title),
                markdown.format_table(
                    TextTable(headings, cells, num_label_columns=len(sweep.options) + 1)
                ),
                layout.format_figure(page, sweep.title, stem),
            ]
    blocks += [
        "## All variants",
        markdown.format_table(summary.build_validation_table(table.variants)),
    ]
    return markdown.join_blocks(*blocks)


def render_robustness_page(table: Table) -> str:
    if not table.evaluation_groups:
        return ""
    page, blocks = layout.get_page_path(table, "robustness"), []
    links = layout.get_model_links(page, table)

    def format_scenario(results: Sequence[EvaluationGroup]) -> Iterator[str]:
        for title, text_table in build_scenario_tables(results).items():
            yield markdown.format_heading(2, title)
            yield markdown.format_table(text_table, links)

    if table.impaired_accuracies:
        overall = markdown.format_table(build_robustness_table(table.sweeps), links)
        blocks += ["## All impairments", overall]
    if {
        sweep.label for sweep in filter_averaged_sweeps(table.sweeps)
    } - table.impaired_accuracies.keys():
        blocks.append(
            "A model has a mean only once all these impairments have run on the same seeds: "
            "`amcbench evaluate --impair` adds what is missing."
        )
    for name, sweeps in group_by_impairment(table.sweeps).items():
        blocks += [
            *format_scenario(sweeps),
            layout.format_figure(
                page, f"Accuracy under {name}", layout.get_impairment_figure_path(table, name)
            ),
        ]
    for results in select_scenario_results(table.evaluation_groups).values():
        if not results[0].impairment:
            blocks += format_scenario(results)
    for results in group_by_other_dataset(table.evaluation_groups, table.rows[0].runs[0].spec.data):
        blocks += [
            markdown.format_heading(2, f"Scores on {results[0].first.data_label}"),
            markdown.format_table(build_scores_table(results), links),
        ]
    if not blocks:
        return ""
    return markdown.join_blocks(
        layout.format_header(page, "Scenarios and other data", table), *blocks
    )


def render_model_page(leaderboard: Leaderboard, table: Table, row: Row) -> str:
    page = layout.get_model_page_path(table, row)
    blocks = [
        layout.format_header(page, row.name, table)
        + "\n"
        + markdown.format_definitions(_describe_model(row)),
        "## Runs",
        markdown.format_table(
            TextTable(RUN_HEADINGS, [_format_run_cells(run) for run in row.runs])
        ),
        layout.format_figure(
            page, "Training curves", layout.get_model_figure_path(table, row, "training")
        )
        * bool(table.recipe.epochs),
        "## Confusion",
        layout.format_figure(
            page, "Confusion matrices", layout.get_model_figure_path(table, row, "confusion")
        ),
        *render_provenance(leaderboard, table, row),
    ]
    if row.runs[0].spec.trial_values:
        cells = [
            [*run.spec.trial_values.values(), format_percent(run.validation.accuracy)]
            for run in row.trials
        ]
        headings = [*summary.build_tuned_columns([row]), "Validation accuracy %"]
        blocks += [
            "## Tuning trials",
            markdown.format_table(TextTable(headings, cells, len(headings) - 1)),
        ]
    if devices := [device for device in table.devices if device in row.timings]:
        cells = [
            [device.label, *summary.format_time_cells(row.timings[device])] for device in devices
        ]
        blocks += [
            "## Time",
            markdown.format_table(TextTable(["Device", *summary.TIME_HEADINGS], cells)),
        ]
    if snrs := table.data.snrs:
        accuracies = zip(snrs, row.get_accuracy_by_snr(), strict=True)
        text_table = TextTable(
            ["SNR (dB)", "Accuracy %"],
            [[f"{snr:g}", format_percent(accuracy)] for snr, accuracy in accuracies],
            0,
        )
        blocks += ["## Accuracy by SNR", markdown.format_table(text_table)]
    return markdown.join_blocks(*blocks)


def _describe_model(row: Row) -> dict[str, str]:
    spec, cost = row.runs[0].spec, row.cost
    low, high = map(format_percent, row.accuracy_interval)
    operations = "operations not counted"
    if cost.macs is not None:
        operations = f"{cost.macs:,} MACs ({cost.flops:,} FLOPs) per frame"
    if cost.uncounted:
        operations += f", leaving out {', '.join(cost.uncounted)}"
    trainable = "" if cost.trainable_parameters is None else f", {cost.num_trainable:,} trainable"
    return {
        "Description": row.model.description,
        "Source": row.model.citation,
        "Model": _format_component(spec.model),
        "Built as": row.runs[0].model.call,
        "Preprocessors": ", then ".join(map(_format_component, spec.preprocessors)),
        "Methods": ", ".join(map(_format_component, spec.methods or ())),
        "First weights": str(spec.init.options["from"]) if spec.init else "",
        "Cost": f"{cost.parameters:,} parameters{trainable}; {operations}",
        "Seeds": f"{summary.format_seed_count(row)}, trained in {' and '.join(row.precisions)}",
        "Trained on": summary.format_training_devices([row]),
        "Records": ", ".join(run.key for run in row.runs),
        "Accuracy": (
            f"{format_percent(row.get_test_score('accuracy'))}% (95% interval {low} to {high})"
        ),
    }


def _format_component(component: ComponentSpec) -> str:
    options = [f"{name}={value}" for name, value in sorted(component.options.items())]
    return f"{component.name} ({', '.join([*options, f'code {component.code[:8]}'])})"


def _format_run_cells(run: Record) -> list[str]:
    return [
        f"{run.spec.seed}{'' if run.converged else ' (did not converge)'}",
        *(format_percent(getattr(run.test, score)) for score in SCORE_NAMES),
        format_number(run.validation_loss, ".4f"),
        f"{run.best_epoch} of {len(run.history)}",
        format_measurement(math.fsum(epoch.seconds for epoch in run.history) / 60),
    ]
