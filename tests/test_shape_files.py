"""Mesh and point cloud files in the forms that exporters write."""

import struct

import numpy as np
import pytest

from vpeg_dist import VpegError
from vpeg_dist.config.importers import ShapeSettings
from vpeg_dist.data.geometry.triangulation import triangulate_polygons
from vpeg_dist.data.importers.shapes import ShapeImporter

BOX_SIZE = np.array([1, 2, 3])
VERTICES = [(x, y, z) for x in (0, 1) for y in (0, 2) for z in (0, 3)]
QUADS = [(0, 1, 3, 2), (4, 6, 7, 5), (0, 4, 5, 1), (2, 3, 7, 6), (0, 2, 6, 4), (1, 5, 7, 3)]
MIXED_FACES = [(0, 1, 3), (0, 3, 2), *QUADS[1:]]


def format_rows(rows, prefix=""):
    return "".join(f"{prefix}{' '.join(map(str, row))}\n" for row in rows)


def encode_ply(vertices, faces, file_format="ascii", vertex_type="float"):
    header = f"ply\nformat {file_format} 1.0\nelement vertex {len(vertices)}\n"
    header += "".join(f"property {vertex_type} {axis}\n" for axis in "xyz")
    header += f"element face {len(faces)}\nproperty list uchar int vertex_indices\nend_header\n"
    face_rows = [(len(face), *face) for face in faces]
    if file_format == "ascii":
        return (header + format_rows([*vertices, *face_rows])).encode()
    order = ">" if "big" in file_format else "<"
    rows = [struct.pack(f"{order}3{vertex_type[0]}", *vertex) for vertex in vertices]
    rows += [struct.pack(f"{order}B{row[0]}i", *row) for row in face_rows]
    return header.encode() + b"".join(rows)


OBJ_TEXT = format_rows(VERTICES, "v ") + format_rows(np.add(QUADS, 1), "f ")
OFF_TEXT = "OFF\n8 7 0\n" + format_rows([*VERTICES, *((len(face), *face) for face in MIXED_FACES)])
BOX_FILES = {
    "tabs.obj": OBJ_TEXT.replace(" ", "\t").encode(),
    "windows.obj": OBJ_TEXT.replace("\n", " # é\r\n").encode("utf-8-sig"),
    "relative.obj": "".join(
        format_rows([VERTICES[index] for index in quad], "v ") + "f -4//1 -3//1 \\\n-2//1 -1//1\n"
        for quad in QUADS
    ).encode(),
    "mixed.off": OFF_TEXT.encode(),
    "text.ply": encode_ply(VERTICES, MIXED_FACES),
    "little.ply": encode_ply(VERTICES, MIXED_FACES, "binary_little_endian"),
    "big.ply": encode_ply(VERTICES, QUADS, "binary_big_endian", "double"),
}


def read_points(path, content):
    path.write_bytes(content)
    importer = ShapeImporter(ShapeSettings(source=str(path.parent)))
    return importer.read_item(importer.list_items()[0]).keypoints[0]


@pytest.mark.parametrize("name", BOX_FILES)
def test_box_is_sampled_in_proportion_to_area(tmp_path, name):
    points = read_points(tmp_path / name, BOX_FILES[name])
    fractions = [np.isclose(points, side, atol=1e-6).mean(axis=0) for side in (0, BOX_SIZE)]
    np.testing.assert_allclose(fractions, [[6 / 22, 3 / 22, 2 / 22]] * 2, atol=0.04)


@pytest.mark.parametrize("name", ["mixed.off", "text.ply", "little.ply", "big.ply"])
def test_every_truncation_is_rejected(tmp_path, name):
    content = BOX_FILES[name]
    for length in range(0, len(content) - 1, 3):
        with pytest.raises(VpegError, match=f"{name} cannot be read"):
            read_points(tmp_path / name, content[:length])


@pytest.mark.parametrize("face", ["f 0 1 2", "f 1 2 9", "f -9 1 2"])
def test_face_with_an_unknown_vertex_is_rejected(tmp_path, face):
    with pytest.raises(VpegError, match="not among its 8 vertices"):
        read_points(tmp_path / "a.obj", f"{OBJ_TEXT}{face}\n".encode())


def test_georeferenced_cloud_keeps_its_precision_or_is_rejected(tmp_path):
    cloud = np.random.default_rng(0).random((1024, 3)) + np.array([5e5, 5.4e6, 100])
    points = read_points(tmp_path / "a.ply", encode_ply(cloud, [], vertex_type="double"))
    np.testing.assert_allclose(
        np.sort(points - points.min(axis=0), axis=0),
        np.sort(cloud - cloud.min(axis=0), axis=0),
        atol=1e-6,
    )
    with pytest.raises(VpegError, match="precision"):
        read_points(tmp_path / "a.ply", encode_ply(cloud, [], "binary_little_endian"))


@pytest.mark.parametrize("seed", range(10))
def test_triangles_of_a_concave_polygon_have_its_area(seed):
    corner_count = 4 + 3 * seed
    radii = np.random.default_rng(seed).uniform(0.1, 1, corner_count)
    angles = np.arange(corner_count) * 2 * np.pi / corner_count
    vertices = np.column_stack(
        [radii * np.cos(angles), np.zeros_like(radii), radii * np.sin(angles)]
    )
    corners = vertices[triangulate_polygons(vertices, [list(range(corner_count))])]
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    expected_area = (radii * np.roll(radii, 1)).sum() * np.sin(angles[1]) / 2
    assert np.linalg.norm(normals, axis=1).sum() / 2 == pytest.approx(expected_area)
