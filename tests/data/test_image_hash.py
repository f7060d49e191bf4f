import cv2
import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

from tomatodet.data.hash_search import HashSearch
from tomatodet.data.image_hash import compute_image_hash, find_duplicate_indices, find_near_duplicates
from tomatodet.data.image_io import find_images, read_image, write_image
from tomatodet.utils.errors import TomatodetError


def encode_hashes(signs):
    return [np.packbits(matrix > 0).tobytes().hex() for matrix in signs]


def get_poses(signs):
    odd = np.resize([1, -1], 16)
    factors = (1, odd, odd[:, None], odd * odd[:, None])
    return [matrix * factor for matrix in (signs, signs.swapaxes(-1, -2)) for factor in factors]


def make_hash_pairs(count, min_distance, max_distance):
    """Returns random sign matrices, and a flipped or rotated copy of each with some signs inverted."""
    rng = np.random.default_rng(0)
    originals = rng.choice([-1, 1], (count, 16, 16))
    originals[:, 0, 0] = 1
    copies = np.array([get_poses(matrix)[index % 8] for index, matrix in enumerate(originals)])
    for copy in copies:
        copy.flat[1 + rng.permutation(255)[: rng.integers(min_distance, max_distance + 1)]] *= -1
    return originals, copies


def compute_all_distances(first, second):
    products = [pose.reshape(-1, 256) @ second.reshape(-1, 256).T.astype(float) for pose in get_poses(first)]
    return (256 - np.max(products, 0)) / 2


def test_duplicate_search_equals_exhaustive_search():
    originals, copies = make_hash_pairs(600, 28, 36)
    matches = compute_all_distances(copies, originals) <= 32
    expected = np.where(matches.any(1), matches.argmax(1), -1)
    assert 200 < matches.sum() < 500
    assert (
        find_duplicate_indices(encode_hashes(copies), encode_hashes(originals)).tolist() == expected.tolist()
    )


def test_components_equal_exhaustive_search():
    signs = np.concatenate(make_hash_pairs(300, 40, 64))
    signs = np.concatenate([signs, np.repeat(signs[:3], 40, axis=0)])  # buckets longer than one window
    expected = connected_components(compute_all_distances(signs, signs) <= 56)[1]
    search = HashSearch(encode_hashes(signs), encode_hashes(signs), 56, miss_probability=1e-6)
    assert search.find_components(np.arange(len(signs))).tolist() == expected.tolist()


def test_duplicate_is_found_behind_many_near_misses():
    (original,), (near_miss,) = make_hash_pairs(1, 33, 33)
    others = encode_hashes([near_miss] * 3000 + [original])
    assert find_duplicate_indices(others[-1:], others).tolist() == [3000]


def test_hash_equals_the_one_in_existing_weights(tmp_path, make_texture):
    write_image(path := tmp_path / "a.png", make_texture(0))
    assert compute_image_hash(path) == "d2c86ca6b92dd6a6f2e9bdb6e44f3aaebf6465fee300c4e3a633450f7dea6d75"


def test_damaged_hash_list_is_refused():
    with pytest.raises(TomatodetError, match="damaged"):
        find_near_duplicates(["ff" * 32], ["xyz"])


def test_hashes_match_copies_and_nothing_else(write_files, make_texture):
    image = make_texture(0, 640, 480)
    copies = [cv2.resize(image, (213, 160)), np.rot90(image), np.rot90(image, 2), image[:, ::-1], image // 2]
    others = [make_texture(1, 640, 480), np.full_like(image, 90)]
    root = write_files({f"{number}.jpg": image for number, image in enumerate([image, *copies, *others])})
    first, *rest = map(compute_image_hash, find_images(root))
    assert find_near_duplicates(rest, [first, rest[-1]]).tolist() == [True] * 5 + [False] * 2
    assert find_near_duplicates([], rest).shape == (0,)
    assert not find_near_duplicates(rest, []).any()


@pytest.mark.parametrize("layout", ["laboro/images/{}", "tomatod/{}"])
def test_real_val_images_match_their_copies_and_no_training_image(real_data, tmp_path, layout):
    train, val = (find_images(real_data / layout.format(split)) for split in ("train", "val"))
    hashes = list(map(compute_image_hash, val))
    assert not find_near_duplicates(hashes, list(map(compute_image_hash, train))).any()
    for path in val:
        copy = cv2.resize(np.rot90(read_image(path)), None, fx=0.4, fy=0.4)
        cv2.imwrite(str(tmp_path / path.name), copy, [cv2.IMWRITE_JPEG_QUALITY, 50])
    assert find_near_duplicates(hashes, list(map(compute_image_hash, find_images(tmp_path)))).all()
