-- Runs the set-up from docs/editors.md, word for word: nvim --clean --headless -l tests/editor/neovim.lua
local manual = table.concat(vim.fn.readfile("docs/editors.md"), "\n")
local setup = assert(manual:match("```lua\n(.-)```"), "docs/editors.md has no Lua block")

local project = vim.fn.tempname()
vim.fn.mkdir(project .. "/.git", "p")
local script = vim.fn.readfile("tests/editor/train.py")
-- Neovim counts columns in bytes, so these characters must move the mark by more than their number.
script[20] = script[20]:gsub("levels = ", "levels = größe = ")
vim.fn.writefile(script, project .. "/train.py")
vim.cmd.cd(project)

local function eventually(what, find)
  local found
  assert(vim.wait(30000, function()
    found = find()
    return found ~= nil
  end, 50), "never saw " .. what)
  return found
end

local function expect(text, part)
  assert(text:find(part, 1, true), ("expected %q in %q"):format(part, text))
end

assert(load(setup))()
vim.cmd.edit("train.py")
local training = vim.system({ "probe", "run", "train.py" }):wait()
assert(training.code == 0, training.stderr)

local diagnostic = eventually("a diagnostic", function()
  return vim.diagnostic.get(0, { severity = vim.diagnostic.severity.ERROR })[1]
end)
local marked = vim.api.nvim_buf_get_text(0, diagnostic.lnum, diagnostic.col, diagnostic.end_lnum, diagnostic.end_col, {})
assert(marked[1] == "torch.log(scaled)", marked[1])
assert(diagnostic.code == "nonfinite-forward", diagnostic.code)

local hint = eventually("an inlay hint", function()
  return vim.iter(vim.lsp.inlay_hint.get({ bufnr = 0 })):find(function(each)
    return each.inlay_hint.position.line == diagnostic.lnum
  end)
end)
expect(hint.inlay_hint.label, "float32[32, 10]")

eventually("a code lens", function()
  return vim.lsp.codelens.get({ bufnr = 0 })[1]
end)

vim.api.nvim_win_set_cursor(0, { diagnostic.lnum + 1, diagnostic.col + #"torch." })
vim.lsp.buf.hover()
local hover = eventually("a hover", function()
  return vim.b.lsp_floating_preview
end)
expect(table.concat(vim.api.nvim_buf_get_lines(vim.api.nvim_win_get_buf(hover), 0, -1, true), "\n"), "mean")

vim.lsp.buf.code_action({
  apply = true,
  filter = function(action)
    return action.title == "Clamp the argument of log"
  end,
})
eventually("the diagnostic fade", function()
  return vim.diagnostic.get(0, { severity = vim.diagnostic.severity.HINT })[1]
end)
expect(vim.api.nvim_get_current_line(), "clamp")

local messages = {}
vim.notify = function(message)
  table.insert(messages, message)
end
vim.cmd.ProbeRequest("pause")
expect(eventually("the answer to a request", function()
  return messages[1]
end), "has ended")

local choices
vim.ui.select = function(items, _, choose)
  choices = items
  choose(items[2])
end
vim.cmd.ProbePickRun()
expect(vim.inspect(eventually("the list of runs", function()
  return choices
end)), "train.py")

print("Neovim: diagnostic, inlay hint, code lens, hover, quick fix and commands work\n")
