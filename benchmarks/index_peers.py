"""Build one peer's index from a catalogue of vectors. `index.py` runs this, with the interpreter that has the peer."""

import argparse
import tempfile

import faiss
import numpy as np
import pyarrow.parquet as pq


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", help="autofaiss, or a FAISS factory string")
    parser.add_argument("catalogue")
    parser.add_argument("index")
    options = parser.parse_args()

    column = pq.read_table(options.catalogue, columns=["vector"])["vector"]
    vectors = np.concatenate([chunk.flatten().to_numpy().reshape(len(chunk), -1) for chunk in column.chunks])
    if options.peer == "autofaiss":
        from autofaiss import build_index

        with tempfile.TemporaryDirectory() as folder:
            np.save(f"{folder}/vectors.npy", vectors)
            build_index(folder, options.index, f"{folder}/index.json")
    else:
        vectors = vectors.astype(np.float32)
        index = faiss.index_factory(vectors.shape[1], options.peer, faiss.METRIC_INNER_PRODUCT)
        index.train(vectors)
        index.add(vectors)
        faiss.write_index(index, options.index)


if __name__ == "__main__":
    main()
