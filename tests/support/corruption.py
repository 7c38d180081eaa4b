"""Random corruption of a file in place, for fuzzing the readers."""

from pydicom import dcmread


def truncate(path, rng):
    path.write_bytes(path.read_bytes()[: rng.randrange(path.stat().st_size)])


def flip_bytes(path, rng):
    content = bytearray(path.read_bytes())
    for _ in range(rng.choice([1, 1, 3])):
        content[rng.randrange(128, len(content))] = rng.choice([0, 255, *b"-e9\\", rng.randrange(256)])
    path.write_bytes(content)


def drop_element(path, rng):
    dataset, elements = dcmread(path), []
    dataset.walk(lambda parent, element: elements.append((parent, element)))
    keyword = rng.choice(sorted({element.keyword for _, element in elements}))
    parent, element = rng.choice([entry for entry in elements if entry[1].keyword == keyword])
    element.clear() if rng.random() < 0.5 else parent.pop(element.tag)
    dataset.save_as(path)
