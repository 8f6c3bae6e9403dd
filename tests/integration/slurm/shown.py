"""Reading a job back from Slurm itself."""

import re


async def shown(site, job_id):
    """What `scontrol show job` says, once the job is in Slurm."""
    await site.events.reaches(job_id, "queued", "held")
    status = await site.client.get(job_id)
    text = await site.sh(f"SLURM_TIME_FORMAT=%s scontrol show job {status.native_id}")
    # Versions differ in whether they print one node as "1" or as "1-1".
    text = re.sub(r"NumNodes=(\d+)-\1\b", r"NumNodes=\1", text)
    # Slurm 26.05 has a field of its own for this.
    if "Exclusive=USER" in text:
        text = text.replace("OverSubscribe=NO", "OverSubscribe=USER")
    return {
        key: value.strip()
        for key, value in re.findall(r"([A-Z][\w/:]*)=(.*?)(?=\s+[A-Z][\w/:]*=|$)", text, re.M)
    }
