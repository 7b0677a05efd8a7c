"""Construction of labelled frames from named arrays."""

from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from amcbench import Frames, InputError
from amcbench_arrays.captures import require_no_capture_array
from amcbench_arrays.labels import (
    RML2018_CLASSES,
    map_class_names,
    read_integer_labels,
    read_one_hot_labels,
    read_snrs,
    read_text_labels,
)
from amcbench_arrays.layout import FrameView, build_layout_error, get_frame_axis, list_layouts
from amcbench_arrays.roles import SPLIT_PATTERN, ArrayCollection, normalize_name
from amcbench_arrays.stored import (
    MAX_FRAMES,
    MAX_FRAMES_HINT,
    get_squeezed_shape,
    is_text,
    read_squeezed,
)


def build_frames(collection: ArrayCollection, options: dict[str, str], is_matlab: bool) -> Frames:
    """Return `Frames` whose `iq` is a lazy `FrameView`."""
    if options["first_label"] not in ("", "0", "1"):
        raise InputError(f"first_label must be 0 or 1, not {options['first_label']!r}")
    arrays = collection.arrays
    components = collection.find_frames(options["iq"])
    if 0 in arrays[components[0]].shape:
        raise InputError(f"{collection.describe_array(components[0])} is empty")
    labels_name = collection.find_labels(options["labels"], components)
    # These two formats specify a layout, which applies if the shape is ambiguous.
    is_rml2018 = _is_rml2018(collection, components[0], labels_name)
    default_layouts = ["nlc"] if is_rml2018 else []
    if components == ["iq"] and not is_matlab:
        default_layouts = ["ncl", "nl"]
    layout = _select_layout(collection, components, labels_name, options["layout"], default_layouts)
    iq = FrameView([arrays[component] for component in components], layout)
    num_frames = iq.shape[0]
    if num_frames > MAX_FRAMES:
        raise InputError(f"{components[0]!r} holds {num_frames:,} frames, and {MAX_FRAMES_HINT}")

    if is_text(arrays[labels_name]) and get_squeezed_shape(arrays[labels_name]) == (num_frames, 2):
        # (class, SNR) pairs, as RadioML's example scripts collect them.
        classes, snrs = read_squeezed(arrays[labels_name]).T
        collection = replace(
            collection, arrays={**arrays, labels_name: classes, f"{labels_name}/snr": snrs}
        )
    labels, class_order = _read_labels(collection, labels_name, num_frames, options, is_rml2018)
    used_names = [*components, labels_name]
    groups_name = collection.find_groups(options["groups"], used_names, num_frames)
    official_splits = collection.read_splits(used_names, num_frames)
    snr_name = collection.find_snr(
        options["snr"],
        [*used_names, groups_name or "", *collection.match_capture_names(used_names)],
        num_frames,
    )
    snr = None if snr_name is None else read_snrs(snr_name, collection.arrays[snr_name], num_frames)
    captures = None if groups_name is None else read_squeezed(collection.arrays[groups_name])
    frames = Frames(iq, labels, snr, captures, official_splits, tuple(class_order) or None)
    if captures is None and not options["groups"]:
        split_names = [] if official_splits is None else collection.match_names(SPLIT_PATTERN)
        require_no_capture_array(collection, [*used_names, snr_name, *split_names], frames)
    return frames


def _is_rml2018(collection: ArrayCollection, frames_name: str, labels_name: str) -> bool:
    """Return whether the names and shapes are those of RadioML 2018.01A or its .npy copies."""
    has_original_names = (frames_name, labels_name) == ("X", "Y") and "Z" in collection.arrays
    names = normalize_name(frames_name), normalize_name(labels_name)
    has_npy_names = names == ("signals", "labels") and collection.match_names("snrs")
    num_frames, *frame_shape = get_squeezed_shape(collection.arrays[frames_name]) or [0]
    labels_shape = get_squeezed_shape(collection.arrays[labels_name])
    has_shapes = frame_shape == [1024, 2] and labels_shape == (num_frames, len(RML2018_CLASSES))
    return bool(has_shapes and (has_original_names or has_npy_names))


def _select_layout(
    collection: ArrayCollection,
    components: list[str],
    labels_name: str,
    requested: str,
    default_layouts: list[str],
) -> str:
    description = " with ".join(map(collection.describe_array, components))
    axes = get_squeezed_shape(collection.arrays[components[0]])
    valid_layouts = list_layouts([collection.arrays[component] for component in components])
    if not valid_layouts:
        raise collection.build_error(
            f"{description} does not hold I/Q frames",
            "Save them as real [n, 2, L] or complex [n, L], or add :iq=NAME to the path",
        )
    if requested and requested not in valid_layouts:
        raise InputError(
            f"layout {requested!r} does not fit {description}. Try {' or '.join(valid_layouts)}"
        )
    counts = get_squeezed_shape(collection.arrays[labels_name])
    if len(counts) == 2 and counts[1] == 2:  # two columns, not two frames
        counts = counts[:1]
    candidates = [
        layout
        for layout in ([requested] if requested else valid_layouts)
        if axes[get_frame_axis(layout, axes)] in counts
    ]
    if not candidates:
        raise collection.build_error(
            f"{collection.describe_array(labels_name)} does not have one label for each frame of "
            f"{description}",
            "If its first line is a heading, write 'label' there"
            if counts and counts[0] - 1 in axes
            else "Correct it, or add :labels=NAME or :labels=FILE to the path",
        )
    preferred = [
        layout for layout in candidates if layout in default_layouts and len(layout) == len(axes)
    ]
    if len(preferred or candidates) > 1:
        raise build_layout_error(description, candidates)
    return (preferred or candidates)[0]


def _read_labels(
    collection: ArrayCollection,
    name: str,
    num_frames: int,
    options: dict[str, str],
    is_rml2018: bool,
) -> tuple[NDArray[Any], list[str]]:
    """Return each frame's label, and the class names in the file's order if it lists them."""
    array = collection.arrays[name]
    axes = get_squeezed_shape(array)
    if len(axes) > (1 if is_text(array) else 2):
        raise InputError(
            f"{collection.describe_array(name)} has several labels per frame. Save one class for "
            "each frame"
        )
    if is_text(array):
        if options["classes"] not in ("", "none") or options["first_label"]:
            raise InputError(
                f"the labels in {name!r} are names already. Leave out :classes and :first_label"
            )
        return read_text_labels(array), []
    names = _read_class_names(collection, name, num_frames, options["classes"], is_rml2018)
    if len(axes) == 1:
        labels = read_integer_labels(name, array)
        return map_class_names(labels, names, options["first_label"]) if names else labels, names
    axis = axes.index(num_frames)
    if names and len(names) != axes[1 - axis]:
        raise InputError(
            f"{name!r} has {axes[1 - axis]} columns but there are {len(names)} class names. "
            "Correct them, or add :classes=none to the path"
        )
    labels = read_one_hot_labels(name, array, axis)
    return map_class_names(labels, names, "0") if names else labels, names


def _read_class_names(
    collection: ArrayCollection, labels_name: str, num_frames: int, requested: str, is_rml2018: bool
) -> list[str]:
    corrected = list(RML2018_CLASSES)
    if requested == "rml2018":
        return corrected
    use_rml2018_classes = not requested and is_rml2018
    classes_name = collection.find_classes(requested, labels_name, num_frames)
    if classes_name is None:
        return corrected if use_rml2018_classes else []
    names = [str(name).strip() for name in read_squeezed(collection.arrays[classes_name]).flat]
    if use_rml2018_classes and names != corrected and set(names) == set(corrected):
        raise InputError(
            f"{classes_name!r} lists the classes of RadioML 2018.01A out of order, as its "
            "classes.txt does. Add :classes=rml2018 to the path to correct it, or "
            f":classes={classes_name} to keep it"
        )
    return names
