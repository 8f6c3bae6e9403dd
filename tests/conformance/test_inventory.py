"""The cluster is listed, and verdicts follow from the listing."""

from tests.support import until


async def test_a_small_job_is_placed_and_a_huge_one_is_rejected(site):
    async def listed():
        (cluster,) = await site.client.clusters()
        assert not cluster.listing_error
        return cluster.totals and cluster

    cluster = await until(listed, "a listing", 120, 0.5)
    nodes = (await site.client.nodes(site.cluster)).nodes
    assert sum(node.cpus or 0 for node in nodes) == cluster.totals.cpus > 0
    assert any(queue.default and queue.state == "open" for queue in cluster.queues)

    huge = {"resources": {"cpus_per_task": 1 + max(node.cpus or 0 for node in nodes)}}
    (verdict,) = (await site.client.explain({"script": "true", **huge})).clusters
    assert verdict.verdict == "never" and verdict.reasons
    assert (await site.run(cluster=None, timeout=120, **huge)).state == "rejected"
    placed = await site.run(cluster=None)
    assert (placed.state, placed.cluster) == ("completed", site.cluster) and placed.placement
