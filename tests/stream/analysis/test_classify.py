"""Names are matched by whole words."""

import pytest
from kinestream.stream.analysis.tables.classify import Role, kernel_class, role_of

ROLES = {
    Role.LOADING: """load_batch next_batch dataloader LoadBatch getNextBatch train_dataloader_next
        data_loading DataLoad Trainer.get_data prefetch_batch fetchData get_batch#3
        enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__""",
    Role.SYNC: "cudaStreamSynchronize cuCtxSynchronize hipMemcpy zeEventHostSynchronize",
    Role.PLAIN: """compute_target_batch offload_data metadata_load ComputeTargetBatch OffloadData
        MetadataLoader MetaDataLoad upload_batch forget_data budget_batch download_data
        data_load_balancer DataLoadBalancer get_batch_size GetBatchSize get_data_parallel_rank
        customSynchronize""",
}
CLASSES = {
    "communication": "all_gather_kernel twoShotAllReduce customallreduce multimem_st",
    "convolution": "cudnn::wgrad_alg0_engine sm80_xmma_fprop FusedDgrad deconv2d",
    "other": """small_gather SmallGather recall_reduce ball_gather clone_shot_ multimemcpy
        check_convergence convex_hull EmbedGrad MaxPool2dGrad selfprop""",
}


@pytest.mark.parametrize(("role", "names"), ROLES.items())
def test_roles(role, names):
    assert [name for name in names.split() if role_of(name) != role] == []


@pytest.mark.parametrize(("expected", "names"), CLASSES.items())
def test_kernel_classes(expected, names):
    assert [name for name in names.split() if kernel_class[name] != expected] == []
