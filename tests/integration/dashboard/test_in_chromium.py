"""The dashboard as a person uses it. A tab also fails its test if a script fails or breaks the policy."""

import re

import pytest
from aiohttp import web
from playwright.async_api import expect

from broker.web.listener import listening
from sandbox import ports
from tests.support import GATE
from tests.support.browser import tab

pytestmark = pytest.mark.slow


def card(page, name):
    return page.get_by_role("region", name=name, exact=True)


def press(scope, name):
    return scope.get_by_role("button", name=name, exact=True).click()


def state(page):
    return page.locator("h1 .badge").first


def names(page):
    return page.locator("[data-row]")


async def test_a_token_opens_only_its_own_tenant_and_the_browser_keeps_no_copy(site):
    async with tab(site.browser, site.url) as page:
        await page.goto("/#/jobs")
        for token, shown in (("wrong", "The token is not known."), (" idle ", "No jobs yet")):
            await page.get_by_label("Token").fill(token)
            await page.keyboard.press("Enter")
            await expect(page.get_by_text(shown)).to_be_visible()
        assert await page.evaluate("[document.cookie, localStorage.length, sessionStorage.length]") == [
            "",
            0,
            0,
        ]
        await page.goto("/#/jobs/physics/done")
        await expect(page.get_by_role("alert")).to_contain_text("The token is for the tenant idle.")
        await page.goto("/#/jobs/physics/child?token=viewer")
        await expect(state(page)).to_have_text("waiting")
        assert page.url.endswith("#/jobs/physics/child")
        await expect(page.get_by_role("button", name="Cancel")).to_have_count(0)
        await press(page, "Sign out")
        await expect(page.get_by_label("Token")).to_be_visible()
        await page.reload()
        await expect(page.get_by_label("Token")).to_be_visible()


async def test_a_page_on_another_port_cannot_cancel_a_job(site):
    async def form(_):
        action = f"{site.url}/v1/jobs/child/cancel"
        return web.Response(text=f"<form method=post action={action}><button>Go", content_type="text/html")

    (other := web.Application()).router.add_get("/", form)
    address = f"127.0.0.1:{ports.reserve()}"
    async with listening(other, "other", address), site.open() as signed_in:
        page = await signed_in.context.new_page()
        await page.goto(f"http://{address}")
        await press(page, "Go")
        await expect(page.get_by_text("only by the dashboard's own pages")).to_be_visible()


async def test_the_list_is_live_keeps_its_filters_and_acts_on_many(site):
    async with site.open("jobs?label=set=many") as page:
        await expect(page.get_by_text("No job matches")).to_be_visible()
        await site.park([f"many-{n:02}" for n in range(52)], labels={"set": "many"})
        await expect(page.get_by_text("50 of 52 jobs")).to_be_visible()
        # The rows are loaded apart from their count, and "Older" goes on from the last one that is shown.
        await expect(names(page).first).to_have_text("many-51")
        await page.get_by_role("link", name="Older").click()
        await expect(names(page)).to_have_text(["many-01", "many-00"])

        await page.get_by_role("link", name=re.compile("^waiting")).click()
        await page.keyboard.press("/")
        await page.keyboard.type("NY-4")
        await expect(names(page)).to_have_count(10)
        await page.reload()
        await expect(page.get_by_role("searchbox")).to_have_value("NY-4")
        await expect(names(page)).to_have_count(10)

        for key in "jxjx":
            await page.keyboard.press(key)
        await expect(page.get_by_text("2 selected")).to_be_visible()
        await press(page, "Cancel")
        await press(page.get_by_role("dialog"), "Cancel 2 jobs")
        await expect(names(page)).to_have_text([f"many-4{n}" for n in range(7, -1, -1)])

        await page.get_by_role("searchbox").fill("")
        await expect(names(page)).to_have_count(50)
        await press(page, "Cancel")
        await expect(page.get_by_role("dialog")).to_contain_text("Cancel 50 jobs?")
        await site.park(["many-late"], labels={"set": "many"})
        await press(page.get_by_role("dialog"), "Cancel 50 jobs")
        await expect(names(page)).to_have_text(["many-late"])


async def test_a_job_is_followed_and_controlled_from_its_page(site):
    await site.submit("live", f"echo first\n{GATE}echo second\nsleep 200", hold=True)
    async with site.open("jobs/physics/live") as page, site.client() as client:
        await expect(page.locator(".callout")).to_contain_text("The job is held")
        await press(page, "Release")
        await expect(page.locator(".log")).to_have_text("first")
        await site.rig.sh(f"touch {(await client.get('live')).workdir}/go")
        await expect(page.locator(".log")).to_have_text("first second")
        await press(page, "Cancel")
        await press(page.get_by_role("dialog"), "Cancel the job")
        await expect(state(page)).to_have_text("cancelled")
        await expect(card(page, "Timeline").locator("strong")).to_contain_text(
            ["held", "running", "cancelled"]
        )

        await site.park(["parked"])
        await page.goto("/#/jobs/physics/parked")
        await press(page, "Hold")
        await expect(page.get_by_text("Sent the hold for parked.")).to_be_visible()
        await page.goto("/#/jobs/physics/live")
        await press(page, "Rerun")
        await press(page.get_by_role("dialog"), "Rerun the job")
        await expect(card(page, "Details")).to_contain_text("Rerun oflive")
        await client.cancel(page.url.rpartition("/")[2])


async def test_what_a_job_left_is_shown_and_its_text_stays_text(site):
    async with site.open("jobs/physics/done") as page, site.client() as client:
        await expect(state(page)).to_have_text("completed")
        await expect(page.locator("h1")).to_contain_text(site.MARKUP)
        await expect(page.locator(".log")).to_have_text(f"{site.MARKUP}\n100%")
        await expect(card(page, "Details")).to_contain_text(f"note={site.MARKUP}")
        await expect(card(page, "Request")).to_contain_text('"SECRET": null')
        await expect(card(page, "Usage")).to_contain_text(re.compile(r"Time.* of 5m"))
        await expect(page.locator("main img, main h1 b")).to_have_count(0)
        async with page.expect_download() as saved:
            await card(page, "Outputs").get_by_role("link").click()
        assert (await (await saved.value).path()).read_text() == "42\n"

        await card(page, "Dependencies").get_by_role("link", name="child").click()
        await expect(page.locator(".callout")).to_contain_text("absent (not submitted yet)")
        await expect(card(page, "Dependencies").locator("path")).to_have_count(2)

        for text in ((await client.get("done")).native_id, "onerror", f"note={site.MARKUP}"):
            await page.goto("/#/clusters")
            # A page takes the focus as it opens, and so would take it from the search box.
            await expect(page).to_have_title(re.compile("^Clusters"))
            await page.get_by_role("searchbox").fill(text)
            await page.keyboard.press("Enter")
            await expect(names(page)).to_contain_text([site.MARKUP])


async def test_attempts_and_tasks_each_have_their_log(site):
    async with site.open("jobs/physics/broken") as page:
        await expect(page.locator(".callout")).to_contain_text(re.compile("It failed: exit code 3.*a hole"))
        await expect(page.locator(".log")).to_have_text("run 2")
        await card(page, "Attempts").get_by_role("link", name="1").click()
        await expect(page.locator(".log")).to_have_text("run 1")
        await page.get_by_role("link", name="stderr").click()
        await expect(page.locator(".log")).to_have_text("a hole")

        await page.goto("/#/jobs/physics/array")
        await expect(page.get_by_role("link", name="Task 1: failed")).to_be_visible()
        await page.get_by_role("link", name="Task 0: completed").focus()
        await page.keyboard.press("ArrowRight")
        await page.keyboard.press("Enter")
        await expect(page.locator(".log")).to_have_text("task 1")


async def test_an_operator_sees_all_tenants_and_drains_a_cluster(site):
    await site.submit("costly", tenant="biology", hold=True, resources={"walltime": "1h"})
    async with site.open(token="operator") as page:
        attention = card(page, "Needs attention")
        await expect(attention).to_contain_text(["beta is down"])
        await expect(attention).to_contain_text("The budget of biology is spent")
        await expect(card(page, "Jobs over time").get_by_role("button", name="completed")).to_be_visible()
        await expect(card(page, "alpha")).to_contain_text("Pool small0 of 0 CPUs")
        await card(page, "alpha").get_by_role("link", name="alpha").click()
        await page.get_by_role("group", name="Nodes").get_by_role("link").first.click()
        await expect(page.get_by_role("region", name=re.compile("^Node "))).to_contain_text("CPUs")
        await expect(card(page, "Queues")).to_contain_text("default")

        await press(page, "Drain")
        await page.get_by_label("Reason").fill("New switches")
        await page.keyboard.press("Enter")
        await expect(page.get_by_text("New switches")).to_be_visible()
        await press(page, "Resume")
        await expect(page.get_by_text("New switches")).to_have_count(0)

        await page.keyboard.type("gt")
        await press(card(page, "idle"), "Pause")
        await press(page.get_by_role("dialog"), "Pause the tenant")
        await press(card(page, "idle"), "Resume")
        await expect(card(page, "idle").get_by_role("button")).to_have_text("Pause")
        await page.keyboard.type("ga")
        await expect(page.locator("tbody td:nth-child(4)")).to_contain_text(
            ["resume", "pause", "resume", "drain"]
        )

        await page.keyboard.type("gu")
        await expect(card(page, "Budget of biology")).to_contain_text("Core-hours")
        await expect(page.get_by_role("cell", name="physics")).to_be_visible()
        await page.get_by_label("Group by a label's key").fill("note")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("cell", name=site.MARKUP)).to_be_visible()

        await page.get_by_label("Tenant", exact=True).select_option("biology")
        await page.get_by_role("link", name="Jobs", exact=True).first.click()
        await expect(names(page)).to_have_text(["costly", "theirs"])
        await page.get_by_label("Select costly").check()
        await press(page, "Cancel")
        await press(page.get_by_role("dialog"), "Cancel 1 job")
        await expect(page.get_by_role("row", name="costly")).to_contain_text("cancelled")


async def test_every_page_fits_a_phone_and_the_theme_is_kept(site):
    phone = {"viewport": {"width": 360, "height": 740}, "color_scheme": "dark"}
    async with site.open(token="operator", **phone) as page:
        jobs = {f"jobs/physics/{job_id}": job_id for job_id in ("done", "broken", "array", "child")}
        others = {name: name.title() for name in ("jobs", "clusters", "usage", "tenants", "audit")}
        for route, title in (jobs | others | {"clusters/alpha": "alpha", "": "Overview"}).items():
            await page.goto(f"/#/{route}")
            await expect(page).to_have_title(re.compile(f"^{title}"))
            await expect(page.locator(".loading")).to_have_count(0)
            await expect(page.locator("h1")).to_be_visible()
            assert await page.evaluate("document.documentElement.scrollWidth") <= 360, route
        await expect(page.locator("body")).to_have_css("background-color", "rgb(14, 16, 22)")
        await press(page, "Switch the theme")
        await page.reload()
        await expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")


async def test_an_outage_is_shown_and_outlasted_but_a_withdrawn_token_is_not(site):
    tenants = site.rig.settings["tenants"]
    async with site.open("jobs?q=child") as page, site.open("jobs", "viewer") as viewer:
        await expect(names(page)).to_have_text(["child"])
        await site.rig.worker.kill()
        await expect(page.get_by_role("alert")).to_contain_text(
            "The broker cannot be reached. What you see is from"
        )
        await expect(names(page)).to_have_text(["child"])
        await site.rig.start_worker(
            tenants=tenants | {"physics": tenants["physics"] | {"read_only_token_hashes": []}}
        )
        await site.park(["child-2"])
        await expect(names(page)).to_have_text(["child-2", "child"])
        await expect(page.get_by_role("button", name="Live")).to_be_visible()
        await expect(viewer.get_by_role("alert")).to_have_text("Your session has ended.")
