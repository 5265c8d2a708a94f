"""What travels in pickles between releases, or lies in users' files, can be imported by the same name."""

import pkgutil

import pytest

NAMES = {
    "stoker": "StokerError SourceError SampleError StateError DeviceError ClusterError AuthError",
    "stoker.cluster": "connect JobInfo WorkerInfo",
    "stoker.loader": "Loader",
    "stoker_protocol.adapting": "Verbatim",
    "stoker_protocol.arrays": "as_tensor",
    "stoker_protocol.classes": "find",
    "stoker_protocol.collate": "Padded Masked",
    "stoker_protocol.collations": "Stack Pad",
    "stoker_protocol.errors": "SampleError",
    "stoker_protocol.layout": "Leaf LeafKind",
    "stoker_protocol.packing": "_same",
    "stoker_protocol.passes": "shuffled",
    "stoker_protocol.pattern": "Pattern",
    "stoker_protocol.pickling": "_cached _cached_property _map_again _placed_code",
    "stoker_protocol.randomness": "rng",
    "stoker_protocol.sources": "AdaptedStreams Cached Caching Callback Factory Job Map SampleInfo Streams",
    "stoker_protocol.split_datasets": "DatasetParts",
    "stoker_protocol.split_webdataset": "WebDatasetParts",
    "stoker_protocol.tree": "Tree",
    "stoker_worker.profiling.logbook": "Opener",
    "stoker_worker.profiling.probe": "Plan Probe import_all",
}
OF_THE_TORCH_ADAPTER = {
    "stoker.torch.collation": "Collate DefaultCollate InTensors NoSample",
    "stoker.torch.dataloader": "DataLoader",
    "stoker.torch.sources": "Batches InBatches Indexed Unbatched Workers",
    "stoker.torch.state": "Place",
}


@pytest.mark.parametrize(
    "modules", [NAMES, pytest.param(OF_THE_TORCH_ADAPTER, marks=pytest.mark.long)], ids=["core", "torch"]
)
def test_each_name_is_where_its_pickles_say(modules):
    for module, names in modules.items():
        for name in names.split():
            found = pkgutil.resolve_name(f"{module}:{name}")
            errors = module == "stoker_protocol.errors"  # a trainer has renamed those, and a worker has not
            assert (found.__module__, found.__qualname__) == ("stoker" if errors else module, name)
