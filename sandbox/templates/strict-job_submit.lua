-- The strict centre's filter. It demands a time limit, and writes its own comment on every job.

function slurm_job_submit(job, partitions, uid)
    if job.time_limit == slurm.NO_VAL then
        slurm.log_user("every job must have a time limit")
        return slurm.ESLURM_INVALID_TIME_LIMIT
    end
    job.comment = "checked by the centre"
    return slurm.SUCCESS
end

function slurm_job_modify(job, record, partitions, uid)
    return slurm.SUCCESS
end
