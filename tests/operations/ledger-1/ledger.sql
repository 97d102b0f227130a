--
-- PostgreSQL database dump
--


-- Dumped from database version 15.18 (Debian 15.18-0+deb12u1)
-- Dumped by pg_dump version 15.18 (Debian 15.18-0+deb12u1)

SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;

SET default_tablespace = '';

SET default_table_access_method = heap;

--
-- Name: _sqlx_migrations; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public._sqlx_migrations (
    version bigint NOT NULL,
    description text NOT NULL,
    installed_on timestamp with time zone DEFAULT now() NOT NULL,
    success boolean NOT NULL,
    checksum bytea NOT NULL,
    execution_time bigint NOT NULL
);


--
-- Name: head; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.head (
    seq bigint NOT NULL,
    hash bytea NOT NULL
);

ALTER TABLE ONLY public.head REPLICA IDENTITY FULL;


--
-- Name: keys; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.keys (
    name text NOT NULL COLLATE pg_catalog."C",
    hash bytea NOT NULL,
    settings text NOT NULL,
    created bigint NOT NULL,
    revoked bigint,
    currency text,
    spent text DEFAULT '0'::text NOT NULL,
    month text DEFAULT ''::text NOT NULL,
    month_spent text DEFAULT '0'::text NOT NULL
);


--
-- Name: notices; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.notices (
    seq bigint NOT NULL,
    older_than bigint,
    subject text
);
ALTER TABLE ONLY public.notices ALTER COLUMN subject SET STATISTICS 0;


--
-- Name: personal; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.personal (
    seq bigint NOT NULL,
    salt bytea,
    subjects text,
    content text
);
ALTER TABLE ONLY public.personal ALTER COLUMN salt SET STATISTICS 0;
ALTER TABLE ONLY public.personal ALTER COLUMN subjects SET STATISTICS 0;
ALTER TABLE ONLY public.personal ALTER COLUMN content SET STATISTICS 0;


--
-- Name: records; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.records (
    seq bigint NOT NULL,
    "time" bigint NOT NULL,
    kind text NOT NULL,
    id text NOT NULL,
    key_name text,
    run text,
    details text NOT NULL,
    commitment bytea,
    hash bytea NOT NULL
);


--
-- Name: reservations; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.reservations (
    id text NOT NULL,
    server text NOT NULL,
    key_name text NOT NULL,
    amount text NOT NULL
);


--
-- Name: responses; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.responses (
    seq bigint NOT NULL,
    id text NOT NULL,
    key_name text NOT NULL,
    "time" bigint NOT NULL,
    subjects text,
    input text,
    response text
);
ALTER TABLE ONLY public.responses ALTER COLUMN subjects SET STATISTICS 0;
ALTER TABLE ONLY public.responses ALTER COLUMN input SET STATISTICS 0;
ALTER TABLE ONLY public.responses ALTER COLUMN response SET STATISTICS 0;


--
-- Name: responses_seq_seq; Type: SEQUENCE; Schema: public; Owner: -
--

ALTER TABLE public.responses ALTER COLUMN seq ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.responses_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: servers; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.servers (
    id text NOT NULL,
    url text NOT NULL,
    heartbeat bigint NOT NULL,
    notice bigint NOT NULL
);


--
-- Name: signer; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.signer (
    public_key text NOT NULL
);


--
-- Name: usage; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.usage (
    day text NOT NULL COLLATE pg_catalog."C",
    key_name text NOT NULL COLLATE pg_catalog."C",
    model text NOT NULL COLLATE pg_catalog."C",
    currency text NOT NULL COLLATE pg_catalog."C",
    requests bigint NOT NULL,
    input_tokens bigint NOT NULL,
    cached_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    cost text NOT NULL,
    first_time bigint NOT NULL,
    last_time bigint NOT NULL
);


--
-- Data for Name: _sqlx_migrations; Type: TABLE DATA; Schema: public; Owner: -
--

COPY public._sqlx_migrations (version, description, installed_on, success, checksum, execution_time) FROM stdin;
1	ledger	2026-12-30 03:06:08.78069+00	t	\\xa2e5b53d28afdb46dd99dea2808e37bdb7e1eeb8213e3a481a0534499087f3a70f0ed182c7e48f6a9b4a4ca99e99218e	209374176
\.


--
-- Data for Name: head; Type: TABLE DATA; Schema: public; Owner: -
--

COPY public.head (seq, hash) FROM stdin;
7	\\xf850630773c6ab3e640d011b04b9ed8cc5a59b9cc943120cf79018144b2cb05f
\.


--
-- Data for Name: keys; Type: TABLE DATA; Schema: public; Owner: -
--

COPY public.keys (name, hash, settings, created, revoked, currency, spent, month, month_spent) FROM stdin;
app	\\x0e2743465f92a155b682b09bc4d00b8f598c35b4175ca106be7e8da9d0a71263	{"admin":false,"expires":null,"models":[],"rate_limit":null,"budget":"100000","monthly":false,"log_content":null}	1798599969048	\N	BRL	192	2026-12	192
\.


--
-- Data for Name: notices; Type: TABLE DATA; Schema: public; Owner: -
--

COPY public.notices (seq, older_than, subject) FROM stdin;
1	\N	\N
\.


--
-- Data for Name: personal; Type: TABLE DATA; Schema: public; Owner: -
--

COPY public.personal (seq, salt, subjects, content) FROM stdin;
2	\\x4ae82e6da0f6182b363445e4529f1d3d7a01e0406cb4b2d9e52b18ef8ca89787	\nbia\n	{"request":{"model":"smollm2-135m","temperature":0,"input":"Olá, ação 🕯","max_output_tokens":4,"user":"bia"},"output":[{"text":"Ação ","finish_reason":"length"}]}
3	\\xa897baba87f9cf14b717e0e71b1f45e2904cdedef92a034aaf96fcad6a14eff0	\nbia\n	{"request":{"model":"smollm2-135m","temperature":0,"input":"E depois?","max_output_tokens":4,"previous_response_id":"resp_b7468d3ac50843198a22fcf8494f6018"},"output":[{"text":"Depois?","finish_reason":"stop"}]}
5	\\xbff4e0013a6e9f7015c1a9b78abc205cc050680ce69e4eb21231fbc1ebad9469	\N	{"request":{"model":"smollm2-135m","temperature":0,"input":"wombat","max_output_tokens":4},"output":[{"text":"I'm a helpful","finish_reason":"length"}]}
4	\N	\N	\N
\.


--
-- Data for Name: records; Type: TABLE DATA; Schema: public; Owner: -
--

COPY public.records (seq, "time", kind, id, key_name, run, details, commitment, hash) FROM stdin;
1	1798599969053	key_created	evt_4d51a4ee47b391c2d8c6ee4ccaca867c	(command line)	\N	{"name":"app","settings":{"admin":false,"expires":null,"models":[],"rate_limit":null,"budget":"100000","monthly":false,"log_content":null}}	\N	\\x353550205684f9e6da6991c4dd60b8728f7ace02a404df6994b9d3615ad826b5
2	1798599971818	request	resp_b7468d3ac50843198a22fcf8494f6018	app	\N	{"route":"POST /v1/responses","outcome":"completed","status":200,"model":"smollm2-135m","fingerprints":{"weights":"1f1d17e2c7aa96b17f23f9f986443ec6060b54609e130ec59511f5174ef93084","adapter":null,"template":"454c40da2634356bdf6a2b50d12a5be78d637f1d9aa4161f2dc3e1a83b74fbd3","precision":"bf16"},"parameters":{"seed":-7780288011945272010,"max_tokens":4,"n":1,"temperature":0.0,"top_p":1.0},"tokens":{"input":38,"cached":0,"output":4},"cost":"46","currency":"BRL","timings":{"first_token_ms":618,"total_ms":700},"log_content":"full"}	\\x9a7c1d36d343b27599a14d58051095623ea8678adb8d42bbac13b471b1b7b4f2	\\xd205d193aeee99e1dc4a24af1336f0a0095c975ab4dcfb2b2a148595a3ad9991
3	1798599972443	request	resp_ccc9aeaac3614f4396a0794d2ef03a7c	app	\N	{"route":"POST /v1/responses","outcome":"completed","status":200,"model":"smollm2-135m","fingerprints":{"weights":"1f1d17e2c7aa96b17f23f9f986443ec6060b54609e130ec59511f5174ef93084","adapter":null,"template":"454c40da2634356bdf6a2b50d12a5be78d637f1d9aa4161f2dc3e1a83b74fbd3","precision":"bf16"},"parameters":{"seed":-5053722761359282977,"max_tokens":4,"n":1,"temperature":0.0,"top_p":1.0},"stored_responses":["resp_b7468d3ac50843198a22fcf8494f6018"],"tokens":{"input":56,"cached":32,"output":4},"cost":"64","currency":"BRL","timings":{"first_token_ms":411,"total_ms":568},"log_content":"full"}	\\x27b8dfebb424e0bf5a73eef4d3a0584b8488f390be62fc5eac8c8dd740718c3f	\\x7406fef45164279a792ed5af36d98658fc44a14d081b16c834fcde2ce6bd6158
4	1798599973187	request	resp_2f3bcee61d1046f0bf6d42993b503dfe	app	\N	{"route":"POST /v1/responses","outcome":"completed","status":200,"model":"smollm2-135m","fingerprints":{"weights":"1f1d17e2c7aa96b17f23f9f986443ec6060b54609e130ec59511f5174ef93084","adapter":null,"template":"454c40da2634356bdf6a2b50d12a5be78d637f1d9aa4161f2dc3e1a83b74fbd3","precision":"bf16"},"parameters":{"seed":-1434169432372641378,"max_tokens":4,"n":1,"temperature":0.0,"top_p":1.0},"tokens":{"input":33,"cached":16,"output":4},"cost":"41","currency":"BRL","timings":{"first_token_ms":438,"total_ms":687},"log_content":"full"}	\\xb35a9a9e3e894c2a0ff2fd39972548bbf86165889ce41e10ab0b88e3765b29e1	\\x713312fdef5d5345dad30c9148fe87f46d15d3720c8ff6a35a6b2c5bcde1e424
5	1798599973842	request	resp_835aebe195d349fcbe0de0506a85b882	app	\N	{"route":"POST /v1/responses","outcome":"completed","status":200,"model":"smollm2-135m","fingerprints":{"weights":"1f1d17e2c7aa96b17f23f9f986443ec6060b54609e130ec59511f5174ef93084","adapter":null,"template":"454c40da2634356bdf6a2b50d12a5be78d637f1d9aa4161f2dc3e1a83b74fbd3","precision":"bf16"},"parameters":{"seed":-1031177698937941116,"max_tokens":4,"n":1,"temperature":0.0,"top_p":1.0},"tokens":{"input":33,"cached":16,"output":4},"cost":"41","currency":"BRL","timings":{"first_token_ms":405,"total_ms":615},"log_content":"full"}	\\x977179e20ffef3ca7f1d23ad73bebebae3b90e1a46171975a38f2db1e9a7e401	\\xaa4ef6a8b7b04e6f7798e25394b03369fe5d908eafea4cc79935115b770efe9a
6	1798599974165	request	req_325b1f7c8f1644e1863554dd2fa3e204	app	\N	{"route":"DELETE /v1/responses/{id}","outcome":"completed","status":200,"stored_responses":["resp_835aebe195d349fcbe0de0506a85b882"],"tokens":{"input":0,"cached":0,"output":0},"cost":"0","timings":{"first_token_ms":null,"total_ms":281},"log_content":"none"}	\N	\\x58f4da8d85750d4b0592ef9a0052c628bf64ff377f2f70a948055ea3578de038
7	1798599974715	erasure	evt_bc217b9c998ae6ff93130208f1ccf657	(command line)	\N	{"scope":{"before":null,"ranges":[[4,4]]},"counts":{"records":1,"stored_responses":1,"agent_runs":0,"agent_sessions":0}}	\N	\\xf850630773c6ab3e640d011b04b9ed8cc5a59b9cc943120cf79018144b2cb05f
\.


--
-- Data for Name: reservations; Type: TABLE DATA; Schema: public; Owner: -
--

COPY public.reservations (id, server, key_name, amount) FROM stdin;
cmpl-92c8ada73842470ab8c34fff3934cc86	eb770ac93ee253571758eabe04c76860	app	801
\.


--
-- Data for Name: responses; Type: TABLE DATA; Schema: public; Owner: -
--

COPY public.responses (seq, id, key_name, "time", subjects, input, response) FROM stdin;
1	resp_b7468d3ac50843198a22fcf8494f6018	app	1798599971117	\nbia\n	[{"role":"user","content":"Olá, ação 🕯"}]	{"id":"resp_b7468d3ac50843198a22fcf8494f6018","object":"response","created_at":1798599971,"completed_at":null,"model":"smollm2-135m","status":"incomplete","error":null,"incomplete_details":{"reason":"max_output_tokens"},"output":[{"type":"message","role":"assistant","content":[{"type":"output_text","text":"Ação ","annotations":[],"logprobs":[]}],"id":"msg_b7468d3ac50843198a22fcf8494f6018_0","status":"incomplete"}],"instructions":null,"previous_response_id":null,"tools":[],"tool_choice":"auto","parallel_tool_calls":true,"text":{"format":{"type":"text"}},"reasoning":{"effort":null,"summary":null},"max_output_tokens":4,"temperature":0,"top_p":1.0,"top_logprobs":0,"truncation":"disabled","background":false,"store":true,"metadata":{},"usage":{"input_tokens":38,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens":4,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":42}}
2	resp_ccc9aeaac3614f4396a0794d2ef03a7c	app	1798599971117	\nbia\n	[{"role":"user","content":"Olá, ação 🕯"},{"type":"message","role":"assistant","content":[{"type":"output_text","text":"Ação ","annotations":[],"logprobs":[]}],"id":"msg_b7468d3ac50843198a22fcf8494f6018_0","status":"incomplete"},{"role":"user","content":"E depois?"}]	{"id":"resp_ccc9aeaac3614f4396a0794d2ef03a7c","object":"response","created_at":1798599971,"completed_at":1798599972,"model":"smollm2-135m","status":"completed","error":null,"incomplete_details":null,"output":[{"type":"message","role":"assistant","content":[{"type":"output_text","text":"Depois?","annotations":[],"logprobs":[]}],"id":"msg_ccc9aeaac3614f4396a0794d2ef03a7c_0","status":"completed"}],"instructions":null,"previous_response_id":"resp_b7468d3ac50843198a22fcf8494f6018","tools":[],"tool_choice":"auto","parallel_tool_calls":true,"text":{"format":{"type":"text"}},"reasoning":{"effort":null,"summary":null},"max_output_tokens":4,"temperature":0,"top_p":1.0,"top_logprobs":0,"truncation":"disabled","background":false,"store":true,"metadata":{},"usage":{"input_tokens":56,"input_tokens_details":{"cached_tokens":32,"cache_write_tokens":0},"output_tokens":4,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":60}}
4	resp_835aebe195d349fcbe0de0506a85b882	app	1798599973226	\N	\N	\N
3	resp_2f3bcee61d1046f0bf6d42993b503dfe	app	1798599972500	\N	\N	\N
\.


--
-- Data for Name: servers; Type: TABLE DATA; Schema: public; Owner: -
--

COPY public.servers (id, url, heartbeat, notice) FROM stdin;
eb770ac93ee253571758eabe04c76860	http://127.0.0.1:43005	1798599975274	1
\.


--
-- Data for Name: signer; Type: TABLE DATA; Schema: public; Owner: -
--

COPY public.signer (public_key) FROM stdin;
03a107bff3ce10be1d70dd18e74bc09967e4d6309ba50d5f1ddc8664125531b8
\.


--
-- Data for Name: usage; Type: TABLE DATA; Schema: public; Owner: -
--

COPY public.usage (day, key_name, model, currency, requests, input_tokens, cached_tokens, output_tokens, cost, first_time, last_time) FROM stdin;
2026-12-30	app	smollm2-135m	BRL	4	160	64	16	192	1798599971818	1798599973842
\.


--
-- Name: responses_seq_seq; Type: SEQUENCE SET; Schema: public; Owner: -
--

SELECT pg_catalog.setval('public.responses_seq_seq', 4, true);


--
-- Name: _sqlx_migrations _sqlx_migrations_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public._sqlx_migrations
    ADD CONSTRAINT _sqlx_migrations_pkey PRIMARY KEY (version);


--
-- Name: keys keys_hash_key; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.keys
    ADD CONSTRAINT keys_hash_key UNIQUE (hash);


--
-- Name: keys keys_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.keys
    ADD CONSTRAINT keys_pkey PRIMARY KEY (name);


--
-- Name: notices notices_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.notices
    ADD CONSTRAINT notices_pkey PRIMARY KEY (seq);


--
-- Name: personal personal_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.personal
    ADD CONSTRAINT personal_pkey PRIMARY KEY (seq);


--
-- Name: records records_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.records
    ADD CONSTRAINT records_pkey PRIMARY KEY (seq);


--
-- Name: reservations reservations_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.reservations
    ADD CONSTRAINT reservations_pkey PRIMARY KEY (id);


--
-- Name: responses responses_id_key; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.responses
    ADD CONSTRAINT responses_id_key UNIQUE (id);


--
-- Name: responses responses_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.responses
    ADD CONSTRAINT responses_pkey PRIMARY KEY (seq);


--
-- Name: servers servers_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.servers
    ADD CONSTRAINT servers_pkey PRIMARY KEY (id);


--
-- Name: signer signer_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.signer
    ADD CONSTRAINT signer_pkey PRIMARY KEY (public_key);


--
-- Name: usage usage_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.usage
    ADD CONSTRAINT usage_pkey PRIMARY KEY (day, key_name, model, currency);


--
-- Name: erasures; Type: INDEX; Schema: public; Owner: -
--

CREATE INDEX erasures ON public.records USING btree (seq) WHERE (kind = 'erasure'::text);


--
-- PostgreSQL database dump complete
--


