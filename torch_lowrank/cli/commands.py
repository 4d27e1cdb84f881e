"""The commands and their options. Each imports its work late, so that --help is quick."""

from itertools import count
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option, Typer

from torch_lowrank.cli.messages import check_output

app = Typer(
    help="Low-rank regression and classification for samples that are matrices or images.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ModelOut = Annotated[Path, Option(help="Folder for the model, its report and its figures.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing result.")]
Seed = Annotated[int, Option(min=0, help="Seed of the splits and of training.")]
Device = Annotated[str | None, Option(help="A torch device, such as cpu or cuda.")]
Matrices = Annotated[str, Option("--x", help="Name of the matrices in an .npz or .mat file.")]
SampleAxis = Annotated[int | None, Option(help="Axis of X that counts samples, if in doubt.")]
PathColumn = Annotated[str, Option(help="Manifest column with the images' paths.")]
Balanced = Annotated[bool, Option("--balanced", help="Make each class count equally.")]
Table = Annotated[
    Path | None,
    Option("--table", "--manifest", help="Table with a row for each sample or image."),
]
Response = Annotated[
    str | None,
    Option("--y", "--label", help="Array or column to predict. [default: y; for images, label]"),
]
Covariates = Annotated[
    list[str] | None,
    Option("--z", "--covariate", help="Array or column of covariates; repeat it for several."),
]
Group = Annotated[
    str | None,
    Option(
        "--group",
        "--groups",
        help="Array or column of slide or patient ids, which splits keep whole. "
        "[default: one named group; for images also patient or slide]",
    ),
]
NoGroup = Annotated[bool, Option("--no-group", help="Ignore a manifest's slide or patient ids.")]
KeepBrightness = Annotated[
    bool, Option("--keep-brightness", help="Let an image's overall brightness and colour count.")
]


@app.command()
def demo(
    out: Annotated[
        Path | None, Option(help="The picture. [default: torch_lowrank_demo.png, or a free name]")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Recover shapes from simulated data and save a picture of them."""
    names = (Path(f"torch_lowrank_demo{f'_{i}' if i > 1 else ''}.png") for i in count(1))
    out = out or next(name for name in names if overwrite or not name.exists())
    check_output(out, overwrite, folder=False)
    from torch_lowrank import demo

    out.parent.mkdir(parents=True, exist_ok=True)
    demo.run(out)


@app.command()
def fit(
    data: Annotated[Path, Argument(help="An .npz, .mat or .npy file, or a folder of images.")],
    out: ModelOut,
    table: Table = None,
    x: Matrices = "X",
    y: Response = None,
    z: Covariates = None,
    no_z: Annotated[bool, Option("--no-z", help="Ignore an array or column named z.")] = False,
    group: Group = None,
    no_group: NoGroup = False,
    blocked: Annotated[
        bool, Option("--blocked", help="Rows are in time order: split them into blocks.")
    ] = False,
    task: Annotated[
        Literal["classify", "regress"] | None, Option(help="[default: follows the response]")
    ] = None,
    loss: Annotated[
        Literal["squared", "huber", "poisson"] | None, Option(help="Loss of a regression.")
    ] = None,
    rank: Annotated[
        list[int] | None, Option(min=1, help="Rank to try; repeat it for several.")
    ] = None,
    penalty: Annotated[
        list[str] | None, Option(help="ridge, l1, tv or nuclear; repeat it for several.")
    ] = None,
    balanced: Balanced = False,
    test_folds: Annotated[
        int | None,
        Option(
            min=0,
            max=5,
            help="How many fifths of the data to test on, each with a selection of its own. "
            "[default: 5; 1 above 1,000 samples]",
        ),
    ] = None,
    sample_axis: SampleAxis = None,
    image_size: Annotated[int, Option(min=1, max=2048, help="Side of the grey matrices.")] = 32,
    keep_brightness: KeepBrightness = False,
    path_column: PathColumn = "path",
    seed: Seed = 0,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Select a model by cross-validation, test it and save it."""
    check_output(out, overwrite, folder=True)
    from torch_lowrank.cli import fitting
    from torch_lowrank.io import read_samples

    inputs: dict[str, Any] = {"images": data.is_dir()}
    held = None
    if data.is_dir():
        from torch_lowrank.vision import read_images

        columns: dict[str, Any] = {"path": path_column, "label": y, "covariates": z or ()}
        images = read_images(data, manifest=table, group=False if no_group else group, **columns)
        inputs["pixels"] = {"keep_brightness": keep_brightness, "channels": images.channels}
        samples, held = images.samples(image_size, **inputs["pixels"]), images.stated()
        if task == "regress":
            raise ValueError(
                f"{data}: the labels of images are classes, so --task cannot be regress"
            )
        task = "classify"
    else:
        samples = read_samples(
            data,
            table=table,
            x=x,
            y=y or "y",
            z=() if no_z else z or None,
            groups=group,
            sample_axis=sample_axis,
            labels=task == "classify",
        )
    options = {"ranks": rank, "penalties": penalty, "loss": loss, "device": device}
    options |= {"class_weight": "balanced" if balanced else None}
    fitting.run(
        data,
        samples,
        out,
        inputs=inputs,
        held=held,
        task=task,
        options={name: value for name, value in options.items() if value},
        blocked=blocked,
        test_folds=test_folds,
        seed=seed,
        overwrite=overwrite,
    )


@app.command()
def finetune(
    folder: Annotated[Path, Argument(help="Images, in a subfolder for each class.")],
    out: ModelOut,
    manifest: Table = None,
    path_column: PathColumn = "path",
    label: Response = None,
    group: Group = None,
    no_group: NoGroup = False,
    covariate: Covariates = None,
    backbone: Annotated[
        str, Option(help="A timm model, or torchvision/NAME.")
    ] = "resnet18.a1_in1k",
    start: Annotated[
        Path | None, Option("--from", help="A saved model to go on from, in place of a backbone.")
    ] = None,
    weights: Annotated[
        Path | None, Option(help="Local file of pretrained weights. [default: the model hub's]")
    ] = None,
    image_size: Annotated[
        int | None, Option(min=16, max=2048, help="Side of the network's input. [default: 96]")
    ] = None,
    stage: Annotated[int | None, Option(help="Backbone stage. [default: by image size]")] = None,
    rank: Annotated[int | None, Option(min=1, help="Rank of the head. [default: 2]")] = None,
    keep_brightness: KeepBrightness = False,
    epochs: Annotated[int, Option(min=0, help="0 fits only the head.")] = 15,
    batch_size: Annotated[int, Option(min=1, help="Images for each step.")] = 32,
    head_lr: Annotated[float, Option(min=0, help="Peak rate of the head.")] = 1e-2,
    backbone_lr: Annotated[
        float | None, Option(min=0, help="Peak rate of the backbone. [default: by its kind]")
    ] = None,
    balanced: Balanced = False,
    views: Annotated[
        int | None, Option(help="Flips and turns to average: 1, 2, 4 or 8. [default: 8]")
    ] = None,
    test: Annotated[
        float, Option(min=0, max=0.5, help="Fraction held out for the report; 0 for none.")
    ] = 0.2,
    validation: Annotated[
        Path | None, Option(help="Folder that checks and calibrates. [default: 5% to 15% held out]")
    ] = None,
    workers: Annotated[int | None, Option(min=0, help="Threads that decode images.")] = None,
    seed: Seed = 0,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Train a CNN with a low-rank head on images. Run it again to resume."""
    check_output(out, overwrite, folder=True)
    from torch_lowrank import load, vision
    from torch_lowrank.cli import finetuning

    columns: dict[str, Any] = {"path": path_column, "label": label, "covariates": covariate or ()}
    finetuning.run(
        vision.read_images(
            folder, manifest=manifest, group=False if no_group else group, **columns
        ),
        out,
        test=test,
        seed=seed,
        overwrite=overwrite,
        validation=vision.read_images(validation, **columns) if validation else None,
        backbone=load(start) if start else backbone,
        pretrained=weights or True,
        image_size=image_size,
        stage=stage,
        rank=rank,
        keep_brightness=keep_brightness,
        views=views,
        epochs=epochs,
        batch_size=batch_size,
        head_lr=head_lr,
        backbone_lr=backbone_lr,
        class_weight="balanced" if balanced else None,
        workers=workers,
        device=device,
    )


@app.command()
def predict(
    model: Annotated[Path, Argument(help="A saved model of either kind.")],
    data: Annotated[Path, Argument(help="An array file, a folder of images or one image.")],
    out: Annotated[Path, Option(help="The CSV file to write.")],
    table: Table = None,
    x: Matrices = "X",
    z: Covariates = None,
    sample_axis: SampleAxis = None,
    path_column: PathColumn = "path",
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a saved model's predictions as CSV."""
    check_output(out, overwrite, folder=False)
    from torch_lowrank.cli import predicting
    from torch_lowrank.io import write_table

    columns = predicting.run(
        model, data, table=table, x=x, z=z, sample_axis=sample_axis, path=path_column, device=device
    )
    write_table(out, columns, overwrite=overwrite)
    print(f"Saved {len(columns['prediction'])} predictions in {out}")
