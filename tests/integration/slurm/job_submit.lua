-- A site's filter. The job's name chooses what it does.
function slurm_job_submit(job, partitions, uid)
    if job.name == "spent" then
        slurm.log_user("the allocation of this project is spent")
        return 2050 -- ESLURM_ACCOUNTING_POLICY, which 22.05 does not name in Lua
    elseif job.name == "silent" then
        return 2050
    elseif job.name == "error" then
        slurm.log_user("a time limit is required")
        return slurm.ERROR
    elseif job.name == "one" then
        return 1
    elseif job.name == "rewritten" then
        job.comment = "billed to physics"
        job.std_out = "/dev/null"
        job.std_err = "/dev/null"
    end
    return slurm.SUCCESS
end

function slurm_job_modify(request, job, partitions, uid)
    return slurm.SUCCESS
end
